"""The probe. This side plans the copies and keeps the figures; only the worker touches GPUs."""
