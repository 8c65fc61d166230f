"""A CPU kernel's cache key covers the sources that it can inline, and no others."""

from collections import namedtuple

import numba
import pytest

from gpuclust_kernels.runtime.cpu import compiler


@pytest.mark.parametrize(
    ("edited_package", "is_invalidated"),
    [("kmeans", True), ("nearest_center", True), ("distances", True), ("runtime", True), ("diana", False)],
)
def test_an_edit_invalidates_only_the_kernels_that_import_it(monkeypatch, edited_package, is_invalidated):
    kernel_name, scan_package = "gpuclust_kernels.kmeans.cpu_seeding.kernel()", compiler._scan_package
    original_hash = compiler._hash_sources(kernel_name)

    def scan_edited_package(package):
        digest, imported = scan_package(package)
        return (b"edited" if package == edited_package else digest), imported

    monkeypatch.setattr(compiler, "_scan_package", scan_edited_package)
    assert (compiler._hash_sources(kernel_name) != original_hash) == is_invalidated


def test_the_field_order_of_a_nested_argument_is_part_of_the_key():
    first, second = (numba.typeof((0.0, namedtuple("State", fields)(1, 2))) for fields in ("a b", "b a"))
    assert repr(compiler._describe_fields(first)) != repr(compiler._describe_fields(second))
