"""Published methods. Each names the parts in which it differs from MI-FGSM."""

from lpaa.attacks.inits import GlobalMomentum
from lpaa.attacks.rules import Momentum, Sign
from lpaa.attacks.samplers import LPA
from lpaa.attacks.settings import INITS, Recipe
from lpaa.attacks.views import ResizePad

IFGSM = Recipe("ifgsm", "Sign steps", "Kurakin 2017", rule=Sign())
MIFGSM = Recipe("mifgsm", "Sign steps with momentum", "Dong 2018", rule=Momentum())
GMI = Recipe(
    "gmi", "Momentum from a look-ahead", "Wang 2022", rule=Momentum(), init=GlobalMomentum()
)
DIM = Recipe("dim", "Random resize and pad", "Xie 2019", views=(ResizePad(),))
LPAA = Recipe(
    "lpaa", "LPA, started from PI", "CVPR 2026", sampler=LPA(), one_view=True, init=INITS["pi"]
)

RECIPES = [
    IFGSM,
    MIFGSM,
    GMI,
    DIM,
    LPAA,
    Recipe("lpa", "Masked, amplified probes", "CVPR 2026", sampler=LPA(), one_view=True),
    Recipe("pi", "Init: GMIPI, then LPAPI", "CVPR 2026", init=INITS["pi"]),
    Recipe("gmipi", "Init: PI's first phase", "CVPR 2026", init=INITS["gmipi"]),
    Recipe("lpapi", "Init: PI's second phase", "CVPR 2026", init=INITS["lpapi"]),
    Recipe("random", "Init: uniform noise", "CVPR 2026", init=INITS["random"]),
]
