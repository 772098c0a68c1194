"""How each ordinary layer and tensor operation is written for stacked values.

A rule returns None for a use that it does not cover. Layers are matched by exact type, since a
subclass may compute something else.
"""

from treadle.solver.stacking.rules import axes, elementwise, graphs, layers
from treadle.solver.stacking.rules.registry import find_rule

# Importing a module registers its rules.
__all__ = ["axes", "elementwise", "find_rule", "graphs", "layers"]
