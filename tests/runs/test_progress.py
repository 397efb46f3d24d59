import os
import pty
import subprocess
import sys
import termios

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
    termios.tcsetwinsize(writer, (24, 100))
    environment = {"TERM": "xterm", "COLUMNS": "100", "LANG": "C.UTF-8"}
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stderr=writer, env=environment):
        os.close(writer)
        shown = b""
        while b"\n" not in shown:
            shown += os.read(reader, 65536)
    os.close(reader)
    assert "█" in shown.decode()
    assert shown.count(b"\n") == 1
    assert b"a2c [red]<b>" in shown
    assert b"step 1,000  return 12.5" in shown


def test_a_pipe_gets_a_plain_line_per_tenth(capsys):
    exec(SCRIPT, {})
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 11
    assert lines[5].startswith("a2c [red]<b>   50%  step 500  return 12.5")


def test_a_notebook_gets_one_line_that_updates():
    messages = []
    with run_kernel() as client:
        client.execute_interactive(SCRIPT, output_hook=messages.append, timeout=120)
    assert "error" not in [message["msg_type"] for message in messages]
    shown = "".join(x["content"]["text"] for x in messages if x["msg_type"] == "stream")
    assert (shown.count("\n"), shown.count("\r")) == (1, 52)
    assert shown.rpartition("\r")[2].startswith("a2c [red]<b> ██████████, step 1,000")
