import os
import pty
import subprocess
import sys

from jupyter_client.manager import run_kernel

SCRIPT = """
from jaxrl.runs.progress import Progress
bar = Progress("a2c [red]<b>", 0, 1000, visible=True)
for step in range(1, 1001):
    if step % 20 == 0:
        bar.update(step, 12.5)
bar.close()
"""


def test_a_terminal_gets_a_live_bar():
    reader, writer = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "100", "LANG": "C.UTF-8"}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stderr=writer, env=environment):
        os.close(writer)
        shown = b""
        while b"\x1b[?25h" not in shown:  # The cursor comes back at the end.
            shown += os.read(reader, 65536)
    os.close(reader)
    assert "━" in shown.decode()
    assert shown.count(b"\n") == 1
    assert b"a2c [red]<b>" in shown
    assert b"step 1,000  return 12.5" in shown


def test_a_pipe_gets_a_plain_line_per_tenth(capsys):
    exec(SCRIPT, {})
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 11
    assert lines[5].startswith("a2c [red]<b>   50%  step 500  return 12.5")


def test_a_notebook_gets_one_display_that_updates():
    messages = []
    with run_kernel() as client:
        client.execute_interactive(SCRIPT, output_hook=messages.append, timeout=120)
    kinds = [message["msg_type"] for message in messages]
    assert (kinds.count("display_data"), kinds.count("update_display_data")) == (1, 50)
    assert not {"error", "stream"} & set(kinds)
    last = [m for m in messages if m["msg_type"] == "update_display_data"][-1]
    assert '&lt;b&gt; <progress value="1000" max="1000">' in last["content"]["data"]["text/html"]
