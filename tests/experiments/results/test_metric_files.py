"""`metrics.csv` as other programs save it again."""

import numpy as np
import pytest

import jaxrl
from jaxrl.experiments.results.metric_files import read_table

SAVED = {
    "clean": "step,loss,episode_return\n100,0.5,nan\n200,0.25,7.5\n",
    "pandas": ",step,loss,episode_return\n0,100,0.5,\n1,200,0.25,7.5\n",
    "pandas twice": ",Unnamed: 0,step,loss,episode_return\n0,0,100.0,0.5,\n1,1,200.0,0.25,7.5\n",
    "reordered": "episode_return,loss,step\n7.5,0.25,200\nnan,0.5,100\n",
    "spaces": "step, loss, episode_return\n100, 0.5, nan\n200, 0.25, 7.5",
    "semicolons": "\ufeffsep=;\r\nstep;loss;episode_return\r\n100;0,5;#N/A\n;;\n200;0,25;7,5\r\n",
    "tabs": '"Step"\t"Loss"\t"Episode Return"\n100\t0.5\t\n\n2E+02\t0.25\t7.5\n',
    "notes": "My run\nstep,loss,episode_return,note,\n100,0.5,NA,,\n200,0.25,7.5,good,\n",
    "live": "step,loss,episode_return\n100,0.5,nan\n200,0.25,7.5\n300,0.1",
}


@pytest.mark.parametrize("name", SAVED)
def test_it_reads_alike_however_it_was_saved(name, tmp_path):
    (tmp_path / "metrics.csv").write_bytes(SAVED[name].encode())
    curves = {k: np.array(x).tolist() for k, x in read_table(tmp_path / "metrics.csv").items()}
    assert curves == {"loss": [[100, 200], [0.5, 0.25]], "episode_return": [[200], [7.5]]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"step:loss\n1:2\n", "no column named step.*separator"),
        ("step,loss\n1,2\n".encode("utf-16"), "save it as UTF-8"),
        (b"step;loss\n2.000;1\n", "line 2.*'2.000' as its step"),
        (b'step,loss\n"1,024",1\n', "thousands separator"),
        (b'step,loss\n1,"1,024"\n2,0.5\n', "line 2.*'1,024' as its loss"),
        (b"step,loss\n1,0,5\n", "line 2.*has 3 of 2 columns"),
        (b"step,loss\n1,2\n1,3\n", "a step twice"),
    ],
)
def test_what_is_ambiguous_is_named(data, message, tmp_path):
    (tmp_path / "metrics.csv").write_bytes(data)
    with pytest.raises(jaxrl.ConfigError, match=message):
        read_table(tmp_path / "metrics.csv")
