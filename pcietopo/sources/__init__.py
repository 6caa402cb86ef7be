"""Sources turn bytes into a Snapshot. They record facts and judge nothing."""
