"""Vector widths and register tiles for the CPU that Numba compiles for."""

from numba.core.registry import cpu_target

_triple, _name, _feature_list = cpu_target.target_context.codegen().magic_tuple()
_features = set(_feature_list.split(","))

IS_X86: bool = _triple.startswith("x86_64")
WIDENS_FLOAT16: bool = not IS_X86 or "+f16c" in _features
_HAS_AVX512 = "+avx512f" in _features

CACHE_LINE_BYTES = 64
LANES = 16 if _HAS_AVX512 else 8  # on NEON a vector is two registers

# Rows and vectors. The sums take three quarters of the registers: 24 of AVX-512's or NEON's 32, 12 of AVX2's 16.
# Narrow panels share out evenly among threads. Attention often has only a few queries, so its tile is wide.
LINEAR_TILE = (12, 2) if _HAS_AVX512 else (6, 2)
ATTENTION_TILE = (6, 4) if _HAS_AVX512 else (6, 2)
# Widening 12-bit weights takes a byte shuffle and two more operations, for which these have pipes to spare.
SHRINKS_WEIGHTS = "+avx512vbmi" in _features and "+sse4a" in _features  # AMD's, from Zen 4

# The instruction for dot products of bytes. With none, they are widened first.
if ("+avx512vnni" if _HAS_AVX512 else "+avxvnni") in _features:
    BYTE_DOT: str | None = "vnni"
else:
    BYTE_DOT = "avx2" if "+avx2" in _features else "sdot" if "+dotprod" in _features else None
HAS_BFLOAT16_DOT = _HAS_AVX512 and "+avx512bf16" in _features
INTEGER_TILE_ROWS = LINEAR_TILE[0] if BYTE_DOT in ("vnni", "sdot") else LINEAR_TILE[0] * 2 // 3
