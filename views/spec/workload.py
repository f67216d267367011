"""What a peer needs from a program, beyond its rounds."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from mesh.kernels.core.backend import Backend
from mesh.program import Floats, Program
from mesh.views.spec.card import Card
from mesh.views.spec.job import Job


class Serving(Protocol):
    """Answers clients about the model, at the program's present state."""

    @property
    def card(self) -> Card: ...

    def predict(self, inputs: Floats) -> Floats:
        """One flat row of outputs for each flat row of raw inputs."""

    def evaluate(self) -> dict[str, float]:
        """The figures on the test set, if there is one."""

    def weights(self) -> dict[str, Floats]:
        """The parameters by name, in PyTorch's shapes."""

    def statistics(self) -> dict[str, dict[str, float]]:
        """Each parameter's min, max, mean, std and norm."""


@runtime_checkable
class Keeping(Protocol):
    """A Serving whose state also holds the weights of some earlier steps, by name."""

    @property
    def kept(self) -> Sequence[str]: ...

    def kept_weights(self, name: str) -> dict[str, Floats]: ...


class Hardware(Protocol):
    """As much of a Backend as a peer needs."""

    name: str
    description: str

    def staging(self, size: int) -> memoryview: ...


class NativeStep(NamedTuple):
    """The two halves of a step as C functions on the CPU, by address. All arguments are 64-bit words."""

    #: (state, step, first shard, shards, out): write a subtree's gradients.
    compute: int
    #: (state, step, rows): reduce and update, and return whether that was finite. There is a row for each
    #: shard. A subtree's gradients stand in its first, and -0, which adds nothing, in its others.
    apply: int
    state: int


class Post(NamedTuple):
    """Where one subtree's gradients lie in shared memory, a word for each: a stamp above a float's bits."""

    even_address: int
    odd_address: int
    first_shard: int
    shards: int
    #: What the stamp adds to the step.
    salt: int
    is_own: bool


class FusedLoop(Protocol):
    """For a program so small that Python would take most of a round: ways to stay in compiled code."""

    @property
    def shards(self) -> int: ...

    @property
    def backend(self) -> Backend: ...

    def native_step(self) -> NativeStep | None:
        """None off the CPU. It holds for as long as the program lives."""

    def open_trade(self, posts: Sequence[Post]) -> bool:
        """Say where `trade` finds each subtree, our own first. Return False if there are too many."""

    def trade(self, step: int, count: int) -> int:
        """Take up to `count` steps in lockstep through the posts, each wait brief. Return the steps done."""


class Workload(Program, Protocol):
    @property
    def backend(self) -> Hardware: ...

    @property
    def job(self) -> Job | None: ...

    @property
    def fingerprint(self) -> dict[str, str]:
        """Everything of the job, its data and the numerics that decides the bits, by field."""

    @property
    def default_shards(self) -> int | None:
        """None for one a peer."""

    @property
    def default_steps(self) -> int | None:
        """None for no end."""

    @property
    def serving(self) -> Serving | None: ...

    @property
    def fused_loop(self) -> FusedLoop | None: ...
