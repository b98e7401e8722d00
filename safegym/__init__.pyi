from . import tabular as tabular
from .embedding import Classic as Classic
from .embedding import fit as fit
from .errors import SafeGymError as SafeGymError
from .policies import Policy as Policy
from .policies import TimeVarying as TimeVarying
from .policies import load_policy as load_policy
from .rollouts import collect as collect
from .specs import Box as Box
from .specs import Condition as Condition
from .specs import Polytope as Polytope
from .specs import ReachAvoid as ReachAvoid
from .specs import Tube as Tube
from .transitions import Transitions as Transitions

__version__: str
