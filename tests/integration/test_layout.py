"""The parts of the package layout that import-linter cannot check, because they are imported by name."""

import re
from importlib import import_module
from pathlib import Path

import pytest

import gpuclust
from gpuclust._registry import ALGORITHMS
from tests.integration.test_processes import start_python, wait_for_output

# Host code calls these modules on one target only.
SINGLE_TARGET_MODULES = {"agnes.cut": "cpu", "common.sort": "cuda", "neighbors.quantize": "cpu"}


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_kernels_imported_by_name_exist(request, target):
    if target == "cuda":
        request.getfixturevalue("device")
    source = "".join(path.read_text() for path in Path(gpuclust.__file__).parent.rglob("*.py"))
    references = set(re.findall(r'import_kernels\("(\w+)\.(\w+)"\)(?:\.(\w+))?', source))
    assert references
    for package, module_name, attribute in references:
        if SINGLE_TARGET_MODULES.get(f"{package}.{module_name}", target) == target:
            module = import_module(f"gpuclust_kernels.{package}.{target}_{module_name}")
            assert not attribute or hasattr(module, attribute), (module, attribute)


@pytest.mark.parametrize("algorithm", ALGORITHMS.values(), ids=ALGORITHMS)
def test_registry_names_the_package_of_each_estimator(algorithm):
    assert algorithm.import_estimator().__module__ == algorithm.import_module("estimator").__name__


def test_cpu_fit_imports_no_cuda_module_and_no_other_algorithm():
    code = (
        "import sys, gpuclust; gpuclust.KMeans(2, backend='cpu').fit([[0], [1], [5]]); "
        "print(*(name for name in sys.modules if name.startswith('gpuclust')))"
    )
    modules = wait_for_output(start_python(code)).split()
    assert "gpuclust._cluster.kmeans.cpu" in modules
    assert [name for name in modules if re.search("cuda|agnes|birch|clique|dbscan|diana", name)] == []
