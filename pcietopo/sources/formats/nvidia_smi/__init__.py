"""nvidia-smi's outputs. Those that number GPUs without addresses give placeholders."""

from pcietopo.sources.formats.nvidia_smi.nvlink import parse_nvlink
from pcietopo.sources.formats.nvidia_smi.query import parse_query, parse_query_xml
from pcietopo.sources.formats.nvidia_smi.topo import parse_topo

__all__ = ["parse_nvlink", "parse_query", "parse_query_xml", "parse_topo"]
