"""What is known of an op. A rule imports from here all that it needs to describe its own."""

from tfgrads._core.ops.bounds import *
from tfgrads._core.ops.records import *
from tfgrads._core.ops.stack import *
from tfgrads._core.ops.stacking import *
from tfgrads._core.ops.steps import *
from tfgrads._core.ops.wiring import *
