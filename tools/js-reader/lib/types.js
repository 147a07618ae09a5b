// The element types (sections 2.3 and 12.3).

const integer = (size) => ({ size, word: size, mantissa: 0, exponent: 0 });
const float = (size, mantissa, exponent) => ({ size, word: size, mantissa, exponent });
const complex = (part) => ({ ...part, size: 2 * part.size });

const float16 = float(2, 10, 5);
const float32 = float(4, 23, 8);
const float64 = float(8, 52, 11);

/** For each type: the bytes of an element, and the bytes and bit fields of a residual's word. */
export const TYPES = new Map(
  Object.entries({
    bool: integer(1),
    int8: integer(1),
    int16: integer(2),
    int32: integer(4),
    int64: integer(8),
    uint8: integer(1),
    uint16: integer(2),
    uint32: integer(4),
    uint64: integer(8),
    float16,
    float32,
    float64,
    bfloat16: float(2, 7, 8),
    float8_e3m4: float(1, 4, 3),
    float8_e4m3: float(1, 3, 4),
    float8_e4m3b11fnuz: float(1, 3, 4),
    float8_e4m3fn: float(1, 3, 4),
    float8_e4m3fnuz: float(1, 3, 4),
    float8_e5m2: float(1, 2, 5),
    float8_e5m2fnuz: float(1, 2, 5),
    float8_e8m0fnu: integer(1),
    complex32: complex(float16),
    complex64: complex(float32),
    complex128: complex(float64),
  }),
);

export const PACKED_BITS = new Map(
  Object.entries({ int2: 2, uint2: 2, int4: 4, uint4: 4, float4_e2m1fn: 4, float6_e2m3fn: 6, float6_e3m2fn: 6 }),
);
