/* The lengths of a prefix code, by the package-merge algorithm of Larmore and Hirschberg. */

#include "frames.h"

void sort_code(Code *code) {
    int starts[MAX_CODE_BITS + 1] = {0};
    uint8_t used[SYMBOLS];
    int count = 0;
    for (int s = 0; s < SYMBOLS; s++) {
        used[count] = (uint8_t)s;
        count += code->lengths[s] != 0;
    }
    for (int i = 0; i < count; i++) starts[code->lengths[used[i]] - 1]++;
    for (int length = MAX_CODE_BITS - 1; length > 0; length--) starts[length] += starts[length + 1];
    for (int i = 0; i < count; i++) code->sorted[starts[code->lengths[used[i]]]++] = used[i];
    code->count = count;
    code->longest = code->lengths[code->sorted[0]];
}

/* A key is 18 bits of count above the symbol, which take three passes. The last lands in `sorted`. */
static void sort_keys(uint32_t *keys, uint32_t *sorted, int count) {
    for (int shift = 8; shift < 26; shift += 6) {
        int starts[65] = {0};
        for (int i = 0; i < count; i++) starts[(keys[i] >> shift & 63) + 1]++;
        for (int digit = 1; digit < 64; digit++) starts[digit] += starts[digit - 1];
        for (int i = 0; i < count; i++) sorted[starts[keys[i] >> shift & 63]++] = keys[i];
        uint32_t *spare = keys;
        keys = sorted;
        sorted = spare;
    }
}

bool build_code(const uint32_t counts[SYMBOLS], Code *code) {
    uint32_t keys[SYMBOLS], sorted[SYMBOLS], leaves[SYMBOLS + 1], packages[SYMBOLS + 1], merged[2 * SYMBOLS];
    /* For each level, the deepest first: the number of leaves among its n lightest items. */
    uint16_t leaves_among[MAX_CODE_BITS][2 * SYMBOLS + 1];
    int count = 0, package_count = 0;
    for (int s = 0; s < SYMBOLS; s++) {
        keys[count] = counts[s] << 8 | (uint32_t)s;
        count += counts[s] != 0;
    }
    if (count < 2) return false;
    sort_keys(keys, sorted, count);
    for (int i = 0; i < count; i++) leaves[i] = sorted[i] >> 8;
    leaves[count] = UINT32_MAX;

    /* A level starts as the one before it did, up to the first package that differs. */
    for (int level = 0, start = 0; level < MAX_CODE_BITS; level++) {
        uint16_t *among = leaves_among[level];
        int items = count + package_count, same = start / 2;
        packages[package_count] = UINT32_MAX;
        among[0] = 0;
        if (level) memcpy(among, leaves_among[level - 1], (size_t)(start + 1) * sizeof *among);
        for (int i = start, leaf = among[start]; i < items; i++) {
            uint32_t leaf_weight = leaves[leaf], package_weight = packages[i - leaf];
            merged[i] = leaf_weight <= package_weight ? leaf_weight : package_weight;
            leaf += leaf_weight <= package_weight;
            among[i + 1] = (uint16_t)leaf;
        }
        while (same < package_count && packages[same] == merged[2 * same] + merged[2 * same + 1]) same++;
        package_count = items / 2;
        for (int i = same; i < package_count; i++) packages[i] = merged[2 * i] + merged[2 * i + 1];
        while (start < items && start - among[start] < same) start++;
    }

    /* A symbol has a bit for each level at which it is chosen, and the chosen ones are always the lightest. */
    uint8_t levels_ending_at[SYMBOLS + 1] = {0}, length = 0;
    for (int level = MAX_CODE_BITS - 1, chosen = 2 * count - 2; level >= 0; level--) {
        levels_ending_at[leaves_among[level][chosen]]++;
        chosen = 2 * (chosen - leaves_among[level][chosen]);
    }
    memset(code->lengths, 0, SYMBOLS);
    for (int i = count; i > 0; i--) code->lengths[sorted[i - 1] & 255] = length += levels_ending_at[i];
    sort_code(code);
    return true;
}
