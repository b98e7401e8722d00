"""Runs every benchmark, one after another: python -m benchmarks [--quick]."""

import subprocess
import sys

NAMES = (
    "certify",
    "schedules",
    "conditions",
    "tails",
    "features",
    "formulas",
    "logs",
    "embedding",
    "embedding_agents",
    "embedding_gymnasium",
    "embedding_plants",
    "embedding_ablation",
    "embedding_speed",
    "small_map",
    "temporal_estimates",
    "thesis",
    "decisions",
    "tabular",
    "products",
    "proofs",
    "risk",
    "training",
)

failed = []
for name in NAMES:
    print(f"\n# {name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1:]], check=False).returncode:
        failed.append(name)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
