import os
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples" / "research_team" / "demo.py"


def test_the_research_team_finishes_across_two_services():
    scripted = os.environ | {"HELIX_MODEL": ""}
    done = subprocess.run([sys.executable, DEMO], capture_output=True, text=True, env=scripted)
    assert done.returncode == 0, done.stdout + done.stderr
    output = done.stdout
    assert output.count("researcher calls search_notes") == 2
    assert output.index("The run is paused") < output.index("approves the lab's buy_report")
    assert "30 million a kilometre. The ridership report counts 40,000 trips a day." in output
    assert "The team made 9 model requests." in output
