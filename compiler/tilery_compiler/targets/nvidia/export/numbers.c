/* Python's arithmetic, on 64-bit integers and doubles. Where Python would raise, or give an integer
 * that does not fit, a number is undefined, and fails any check. An integer also has its `real`. */

typedef struct {
    int64_t whole;
    double real;
    bool is_defined;
} number;

static inline number whole(int64_t x) { return (number){x, (double)x, true}; }
static inline number real(double x) { return (number){0, x, true}; }
static inline number undefined(void) { return (number){0, 0, false}; }
static inline bool holds(number x) { return x.is_defined && x.real != 0; }

static inline number where(number condition, number yes, number no) {
    return !condition.is_defined ? undefined() : condition.real != 0 ? yes : no;
}

static inline number field(const void *structure, int place) {
    int64_t x;
    memcpy(&x, (const char *)structure + sizeof x * (size_t)place, sizeof x);
    return whole(x);
}

static inline uint64_t magnitude(int64_t x) { return x < 0 ? 0 - (uint64_t)x : (uint64_t)x; }

static inline bool product_fits(int64_t x, int64_t y) {
    uint64_t a = magnitude(x), b = magnitude(y);
    return (a | b) >> 31 == 0 || a == 0 || b <= ((uint64_t)INT64_MAX + ((x < 0) != (y < 0))) / a;
}

static inline bool can_divide(int64_t x, int64_t y) { return y && (x != INT64_MIN || y != -1); }
static inline bool rounds_down(int64_t x, int64_t y) { return x % y && (x < 0) != (y < 0); }

static inline double real_rest(double x, double y) {
    double rest = fmod(x, y);
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

static inline int64_t shifted_right(int64_t x, int64_t y) {
    int count = y < 63 ? (int)y : 63;
    return x < 0 ? ~(~x >> count) : x >> count;
}

static inline int64_t shifted_left(int64_t x, int64_t y) {
    return y < 64 ? (int64_t)((uint64_t)x << y) : 0;
}

static inline bool shift_fits(int64_t x, int64_t y) {
    return y >= 0 && shifted_right(shifted_left(x, y), y) == x;
}

static inline int64_t power_above(int64_t x) {
    int64_t power = 1;
    while (power < x) power *= 2;
    return power;
}

/* A double might lose the parity of a huge exponent, which is all that counts of it. */
static inline double raised(int64_t x, int64_t y) {
    return pow((double)x, (double)(y < 64 ? y : 64 + y % 2));
}

/* An operator of one operand gets it twice. */
#define OPERATOR(name, type, member, result, condition) \
    static inline number name(number a, number b) { \
        type x = a.member, y = b.member; \
        (void)y; \
        return a.is_defined && b.is_defined && (condition) ? result : undefined(); \
    }
#define WHOLE(name, result, condition) \
    OPERATOR(whole_##name, int64_t, whole, whole(result), condition)
#define REAL(name, result, condition) OPERATOR(real_##name, double, real, result, condition)
#define BOTH(name, kind, result) WHOLE(name, result, true) REAL(name, kind(result), true)

BOTH(lt, whole, x < y)
BOTH(le, whole, x <= y)
BOTH(gt, whole, x > y)
BOTH(ge, whole, x >= y)
BOTH(eq, whole, x == y)
BOTH(ne, whole, x != y)
BOTH(min, real, y < x ? y : x)
BOTH(max, real, y > x ? y : x)

WHOLE(add, x + y, y < 0 ? x >= INT64_MIN - y : x <= INT64_MAX - y)
WHOLE(sub, x - y, y < 0 ? x <= INT64_MAX + y : x >= INT64_MIN + y)
WHOLE(mul, x * y, product_fits(x, y))
WHOLE(floordiv, x / y - rounds_down(x, y), can_divide(x, y))
WHOLE(mod, x % y + (rounds_down(x, y) ? y : 0), can_divide(x, y))
WHOLE(pow, (int64_t)raised(x, y), y >= 0 && fabs(raised(x, y)) < 0x1p53)
WHOLE(and, x & y, true)
WHOLE(or, x | y, true)
WHOLE(xor, x ^ y, true)
WHOLE(shl, shifted_left(x, y), shift_fits(x, y))
WHOLE(shr, shifted_right(x, y), y >= 0)
WHOLE(abs, x < 0 ? -x : x, x != INT64_MIN)
WHOLE(ceil, x, true)
WHOLE(floor, x, true)
WHOLE(next_power_of_2, power_above(x), x <= INT64_C(1) << 62)

REAL(add, real(x + y), true)
REAL(sub, real(x - y), true)
REAL(mul, real(x * y), true)
REAL(div, real(x / y), y != 0)
REAL(floordiv, real(rint((x - real_rest(x, y)) / y)), y != 0)
REAL(mod, real(real_rest(x, y)), y != 0)
REAL(pow, real(pow(x, y)), isfinite(pow(x, y)))
REAL(abs, real(fabs(x)), true)
REAL(ceil, whole((int64_t)ceil(x)), fabs(x) < 0x1p63)
REAL(floor, whole((int64_t)floor(x)), fabs(x) < 0x1p63)
REAL(sqrt, real(sqrt(x)), x >= 0)
REAL(log2, real(log2(x)), x > 0)

/* A kernel gets the low bytes of the `whole` of what these give. */

static inline number as_bool(number x) { return x.is_defined ? whole(x.real != 0) : x; }

static inline number as_f64(number x) {
    memcpy(&x.whole, &x.real, sizeof x.real);
    return x;
}

static inline number as_f32(number x) {
    float narrow = (float)x.real;
    x.whole = 0;
    memcpy(&x.whole, &narrow, sizeof narrow);
    return x;
}

/* Rounds to nearest even. The last three are the bits for what is too large, infinite and NaN. */
static inline number as_narrow_float(
    number x, int bits, int fraction, int least_exponent, int too_large, int infinite, int nan) {
    double size = fabs(x.real);
    x.whole = isnan(size) ? nan : infinite;
    if (isfinite(size)) {
        int exponent = size < ldexp(1, least_exponent) ? least_exponent : ilogb(size);
        x.whole = (int64_t)(exponent - least_exponent) << fraction;
        x.whole += llrint(ldexp(size, fraction - exponent));
        if (x.whole > too_large) x.whole = too_large;
    }
    if (signbit(x.real) && !isnan(size)) x.whole |= 1 << (bits - 1);
    return x;
}
