"""The small byte-level transformer that `tf-optim train` trains, for experiments of your own."""

from tf_optim._tools.demo.data import Corpus, load_corpus
from tf_optim._tools.demo.model import build_model
from tf_optim._tools.demo.output import prepare as prepare_output
from tf_optim._tools.demo.output import write_run
from tf_optim._tools.demo.training import Curves, default_optimizer, train

__all__ = [
    "Corpus",
    "Curves",
    "build_model",
    "default_optimizer",
    "load_corpus",
    "prepare_output",
    "train",
    "write_run",
]
