"""The facts that stored runs of an earlier release lack."""

EXAMPLES_FACT = "the content of data.train"
TF32_FACT = "the environment's TF32 setting"

#: Each only checks more, and changes no arithmetic. So a stored run without it may go on.
LATER_FACTS = (EXAMPLES_FACT, TF32_FACT)
