"""Wraps a few lines of PTX into a kernel."""


def make_module(body, parameters=0):
    """PTX in which thread %t runs `body`, with pointer parameters in %p0, %p1 and so on."""
    declared = ", ".join(f".param .u64 p{i}" for i in range(parameters))
    loads = " ".join(f"ld.param.u64 %p{i}, [p{i}];" for i in range(parameters))
    return f""".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry k({declared}) {{
        .reg .u64 %p<8>; .reg .u32 %t; mov.u32 %t, %tid.x; {loads} {body} ret; }}"""
