"""What `record.py` wrote down of the first release."""

import json
from pathlib import Path

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "format-1.json").read_bytes())
