"""SAC's greedy step."""

from jaxtyping import Scalar

from mosopi_jax.greedy.base import Ascent
from mosopi_jax.greedy.surrogate import Surrogate
from mosopi_jax.models.distributions import Distribution


class Entropy(Ascent):
    """Maximises E_pi Q + temperature H(pi) (Haarnoja et al., 2018).

    The optimum is softmax(Q / temperature). The temperature is the algorithm's, as the evaluation
    uses it too.
    """

    def objective(self, surrogate: Surrogate, new: Distribution) -> Scalar:
        return surrogate.gain(new)
