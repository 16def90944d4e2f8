"""Everything that tfgrads needs from TensorFlow's private parts: modules, names and error texts."""

from tfgrads._internals.authors import *
from tfgrads._internals.control import *
from tfgrads._internals.forward_mode import *
from tfgrads._internals.functions import *
from tfgrads._internals.gradients import *
from tfgrads._internals.graphs import *
from tfgrads._internals.higher_orders import *
from tfgrads._internals.modules import *
from tfgrads._internals.observers import *
from tfgrads._internals.operands import *
from tfgrads._internals.passes import *
from tfgrads._internals.patches import *
from tfgrads._internals.replaying import *
from tfgrads._internals.state import *
from tfgrads._internals.tapes import *
from tfgrads._internals.tensors import *
from tfgrads._internals.vectorizing import *
