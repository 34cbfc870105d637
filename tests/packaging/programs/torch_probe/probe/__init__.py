from pathlib import Path

(OPERATORS,) = map(str, Path(__file__).parent.glob("_operators*.so"))
