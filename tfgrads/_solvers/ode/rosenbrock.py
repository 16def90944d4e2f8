"""One step of Rodas5P, an L-stable Rosenbrock pair of orders 5 and 4 (Steinebach, BIT 63, 2023).

With W = I − γ h ∂f/∂y, stage i solves

    W kᵢ = γ (h f(t + cᵢ h, y + Σ aᵢⱼ kⱼ) + Σ Cᵢⱼ kⱼ + dᵢ h² ∂f/∂t).

There is no Newton iteration, so a step is a fixed formula that can be differentiated.
"""

from collections.abc import Callable

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._solvers.ode.method import Field, combine, time_at

GAMMA = 0.21193756319429014
_SHARES = (0.6358126895828704, 0.4095798393397535, 0.9769306725060716, 0.4288403609558664, 1, 1, 1)
# fmt: off
_IN_TIME = (-0.42387512638858027, -0.3384627126235924, 1.8046452872882734, 2.325825639765069,
            0, 0, 0)
# The last two stages and the result need no row here: each is the previous state plus the previous
# stage.
_A = (
    (3.0,),
    (2.849394379747939, 0.45842242204463923),
    (-6.954028509809101, 2.489845061869568, -10.358996098473584),
    (2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641),
    (-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256,
     0.030198172008377946),
    None,
    None,
)
_C = (
    (-14.155112264123755,),
    (-17.97296035885952, -2.859693295451294),
    (147.12150275711716, -1.41221402718213, 71.68940251302358),
    (165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306),
    (24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125,
     -0.6610691825249471),
    (30.91273214028599, -3.1208243349937974, 77.79954646070892, 34.28646028294783,
     -19.097331116725623, -28.087943162872662),
    (37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047,
     -40.06618937091002, -54.66780262877968, -9.48861652309627),
)
# fmt: on


def step(
    field: Field,
    linearized: Tensors,
    t: tf.Tensor,
    t_next: tf.Tensor,
    y: tf.Tensor,
    resolve: Callable[[tf.Tensor], tuple[Callable[[tf.Tensor], tf.Tensor], tf.Tensor]],
) -> list[tf.Tensor]:
    """From y at t to t_next. `resolve` is as in `resolvent.Dense`.

    `linearized` holds the slope at the start, and its derivatives in the time and in the state.
    The results are the next state, its error, γ h f and what stands for W⁻¹.
    """
    h = tf.cast(t_next - t, y.dtype)
    slope, in_time, jacobian = linearized
    (solve, resolvent), drift = resolve((GAMMA * h) * jacobian), h * in_time
    stages, state = [solve(h * (slope + GAMMA * drift))], y
    for share, d, a, c in zip(_SHARES, _IN_TIME, _A, _C, strict=True):
        state = y + combine(a, stages) if a else state + stages[-1]
        forcing = combine((1, d), [field(time_at(share, t, t_next), state), drift])
        stages.append(solve(h * forcing + combine(c, stages)))
    return [state + stages[-1], stages[-1], (GAMMA * h) * slope, tf.stop_gradient(resolvent)]
