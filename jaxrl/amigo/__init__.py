"""AMIGo: a teacher sets goals in a maze for an IMPALA student (Campero et al., 2021)."""

from jaxrl.amigo.config import Config
from jaxrl.runners import training

__all__ = ["Config", "make_train"]

make_train = training.make_train_for(Config)
