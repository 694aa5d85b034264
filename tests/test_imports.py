"""The package's modules form no circle, not even by an import inside a function."""

import graphlib

import grimp


def test_the_modules_can_be_put_in_one_order():
    graph = grimp.build_graph("smdebug_lite", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100
