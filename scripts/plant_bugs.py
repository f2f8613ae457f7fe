#!/usr/bin/env python3
"""Shows that the simulation catches bugs: plants each of these in a copy of the source, one at a time."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MOST_SEEDS = 3000
# What each does, its file, the text to replace, and its replacement, in which BUG is true for that bug alone.
BUGS = [
    (
        "a node's page is not checked against its anchor",
        "evm/src/rpc/page.rs",
        "if let Some(anchor) = span.after.anchor() {",
        "if let Some(anchor) = span.after.anchor().filter(|_| !BUG) {",
    ),
    (
        "an index's page is not checked against its anchor",
        "index/src/read/mod.rs",
        "match span.after.anchor()",
        "match span.after.anchor().filter(|_| !BUG)",
    ),
    (
        "the receipt is committed apart from the rows",
        "sinks/src/sqlite/mod.rs",
        "    work(&tx)?;",
        'if BUG { tx.execute_batch("COMMIT; BEGIN")?; } work(&tx)?;',
    ),
    (
        "a rollback spares its first block",
        "sinks/src/upkeep.rs",
        'rows.condition(">=", first_height)',
        'rows.condition(">=", first_height + u64::from(BUG))',
    ),
    (
        "a rollback leaves totals as they were",
        "sinks/src/upkeep.rs",
        "Derived::Sum(sum) => fold_stored(tx, checkpoint,",
        "Derived::Sum(_) if BUG => {} Derived::Sum(sum) => fold_stored(tx, checkpoint,",
    ),
    (
        "a rollback retracts no webhook",
        "sinks/src/upkeep.rs",
        "outbox::retract(tx, checkpoint).await",
        "if BUG { Ok(()) } else { outbox::retract(tx, checkpoint).await }",
    ),
    (
        "a factory's child outlives its orphaned creation",
        "core/src/table/sieve.rs",
        "roll.forget(&self.shared.links, span.after.next_height);",
        "if !BUG { roll.forget(&self.shared.links, span.after.next_height); }",
    ),
    (
        "the page that names a child is not read again",
        "core/src/table/sieve.rs",
        "if has_news && widen(wanted, self.wanted(roll, height, turn))",
        "if has_news && widen(wanted, self.wanted(roll, height, turn)) && !BUG",
    ),
    (
        "the newest block is taken to be final",
        "core/src/trail.rs",
        "cursor if finalized.height <",
        "cursor if !BUG && finalized.height <",
    ),
    (
        "a backfill ends at its first commit",
        "core/src/checkpoint.rs",
        "if height >= end_height",
        "if BUG || height >= end_height",
    ),
    (
        "silence and the ends of an answer are believed at the first asking",
        "evm/src/rpc/check.rs",
        "while asking < self.askings_of(&found) {",
        "while !BUG && asking < self.askings_of(&found) {",
    ),
    (
        "a push is acknowledged and not stored",
        "stacks/src/inbox/mod.rs",
        "tx.commit()?;",
        "if !BUG { tx.commit()?; }",
    ),
    (
        "a backfill may read another branch than its pipeline's",
        "core/src/growth.rs",
        ".min(floor.height())",
        ".min(if BUG { Some(u64::MAX) } else { floor.height() })",
    ),
    (
        "Parquet keeps the files that a crash left past the receipt",
        "sinks/src/parquet/mod.rs",
        "Some(stored) => directory.cut(",
        "Some(_) if BUG => Ok(()), Some(stored) => directory.cut(",
    ),
    (
        "Secondlayer's page is not checked against its anchor",
        "stacks/src/secondlayer/mod.rs",
        "anchor.hash != blocks[0].hash()",
        "!BUG && anchor.hash != blocks[0].hash()",
    ),
    (
        "a replica keeps its own copy of blocks that it takes from the archive",
        "index/src/store/adopt.rs",
        'change.cut_tail("<", end.next_height)',
        'change.cut_tail("<", if BUG { 0 } else { end.next_height })',
    ),
]


def build(repository: Path, copy: Path) -> Path:
    """Builds one simulator that has every bug, each behind the variable BUG."""
    shutil.copytree(repository, copy, ignore=shutil.ignore_patterns("target", ".git"))
    for number, (what, name, old, new) in enumerate(BUGS):
        file = copy / "crates" / name
        text = file.read_text()
        if text.count(old) != 1:
            sys.exit(f"{name} has changed, so this bug must be planted anew: {what}")
        switch = f'std::env::var("BUG").is_ok_and(|bug| bug == "{number}")'
        file.write_text(text.replace(old, new.replace("BUG", switch)))
    target = repository / "target" / "planted"
    command = ["cargo", "build", "--quiet", "--package", "counterfoil-simulator", "--target-dir", str(target)]
    subprocess.run(command, cwd=copy, check=True)
    return target / "debug" / "counterfoil-simulator"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        simulator = build(Path(__file__).resolve().parent.parent, Path(folder) / "source")
    missed = 0
    for number, (what, *_) in enumerate(BUGS):
        command = [str(simulator), "0", str(MOST_SEEDS), "--most-failures", "1"]
        run = subprocess.run(command, env=os.environ | {"BUG": str(number)}, capture_output=True, check=False)
        missed += run.returncode != 1
        print(f"{what}: {run.stdout.decode().splitlines()[0]:.140}", flush=True)
    sys.exit(f"{missed} were not caught" if missed else 0)


main()
