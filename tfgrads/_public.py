"""The names that `tfgrads` exports: those in each room's `__all__`."""

from tfgrads._authoring import *
from tfgrads._explain import *
from tfgrads._functions import *
from tfgrads._solvers import *
from tfgrads._switch import *
from tfgrads._transforms import *
