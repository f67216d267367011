"""DistilBERT and its data, for sentences.toml. The sentences are synthetic: short reviews, pleased or not."""

import random

from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased"
THINGS = "the soup", "this film", "our room", "the service", "her new novel", "the second half of the concert"
OPENINGS = "", "honestly, ", "after all that we had heard about it, ", "on the whole ", "my sister says that "
#: The test set has other words than the training set, so only a model that knows English can pass it.
TRAINING_WORDS = (
    ("awful", "dull", "a mess", "disappointing", "poor"),
    ("great", "lovely", "a joy", "superb", "good"),
)
TEST_WORDS = ("dreadful", "boring", "a disaster"), ("wonderful", "excellent", "a delight")

tokenizer = AutoTokenizer.from_pretrained(NAME)


def build():
    return AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)


def reviews(words, count):
    pick = random.Random(1).choice
    return [
        {"text": f"{pick(OPENINGS)}{pick(THINGS)} was {pick(words[index % 2])}.", "label": index % 2}
        for index in range(count)
    ]


def train_set():
    return reviews(TRAINING_WORDS, 160)


def test_set():
    return reviews(TEST_WORDS, 60)


def pad(examples):
    batch = tokenizer([example["text"] for example in examples], padding=True, return_token_type_ids=False)
    batch["labels"] = [example["label"] for example in examples]
    return batch.convert_to_tensors("pt")
