"""The saved format of DIANA."""

from gpuclust._serialization.linkage import LINKAGE_SCHEMA

SCHEMA = LINKAGE_SCHEMA
