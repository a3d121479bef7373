// Tiles of whole numbers. Activations are rounded too, each row's step on its own, so a step's sums
// are exact, and only its scaling rounds.
#pragma once

#include "tiles.h"

template <class Integer>
struct Tiles<IntegerStep<Integer>> {
    using Step = IntegerStep<Integer>;
    // A row has two integer sums. Its float sums are touched once a step, and stay in memory.
    static constexpr int MOST_ROWS = LANES == 16 ? (Step::IS_BYTES ? 12 : 10) : REGISTERS / 4;

    struct Inputs {
        int32_t words[Step::WORDS];
        float scale;
        uint32_t excess;  // what these inputs alone add: by the weights' offset, or when crossed

        INLINE void fill(const float* from, const float* input_scales, int count) {
            Group<Integer> group(from, input_scales, count);
            int used = Step::words_for(count);
            std::fill(words + round_up(count, TURN) / Step::PER_WORD, words + used, 0);
            group.round_into(words);
            scale = group.scale;
            if constexpr (Step::OFFSET) excess = offset_excess(words, used);
            if constexpr (Step::HAS_EXCESSES) excess = crossed_excess(words, used);
        }
    };

    template <int ROWS, int PANELS, int PREFETCHES>
    static void multiply(Tile<Step> tile) {
        constexpr bool MAY_CROSS = Step::HAS_EXCESSES && ROWS >= 3;
        bool crossed = false;
        if constexpr (MAY_CROSS) crossed = crossing_pays();
        for (; tile.depth > 0; tile.depth -= Step::DEPTH, tile.weights++, tile.x += ROWS) {
            Bits dots[PANELS][ROWS][2];  // unsigned, since an excess may wrap
            if (crossed) sum_step<ROWS, PANELS, PREFETCHES, MAY_CROSS>(tile, dots);
            else sum_step<ROWS, PANELS, PREFETCHES, false>(tile, dots);

            for (int i = 0; i < 2 * PANELS; i++) {
                int p = i / 2, half = i % 2;
                const auto& head = moved(tile.weights, p * tile.panel_stride)->head;
                Vec scales = load(head.scales + half * LANES);
                Vec* sums = tile.sums + p * ROWS * 2 + half;
                const Inputs* x = tile.x;
                Bits excess{};
                if constexpr (MAY_CROSS)
                    if (crossed) excess = read_as<Bits>(head.excesses + half * LANES);
                for (int row = 0, resume = tile.resume; row < ROWS; row++) {
                    Bits whole = dots[p][row][half];
                    if (Step::OFFSET || crossed) whole -= excess + x[row].excess;
                    sums[2 * row] = mul_add(__builtin_convertvector(Ints(whole), Vec),
                                            scales * x[row].scale, resume ? sums[2 * row] : Vec{});
                }
            }
            tile.resume = true;
        }
    }

private:
    // On its own, or GCC spills the sums to make room for the code that follows.
    template <int ROWS, int PANELS, int PREFETCHES, bool CROSSED>
    __attribute__((noinline)) static void sum_step(Tile<Step>& tile, Bits (*out)[ROWS][2]) {
        constexpr int HEAD = sizeof tile.weights->head, BEAT_LINES = Step::BEAT_BYTES / CACHE_LINE;
        const int64_t stride = tile.panel_stride, prefetch_step = tile.prefetch_step;
        const int64_t words = Step::words_for(std::min<int64_t>(tile.depth, Step::DEPTH));
        const Step* step = tile.weights;
        const Inputs* x = tile.x;
        constexpr int HEAD_PREFETCHES = ceil_div(PREFETCHES * HEAD, Step::BEAT_BYTES);
        prefetch_lines<2, PANELS, HEAD_PREFETCHES>(tile.prefetch, stride);
        const char* prefetch = tile.prefetch + prefetch_step * HEAD / Step::BEAT_BYTES;

        Ints dots[PANELS][ROWS][2] = {};
        for (int64_t word = 0; word < words; word += Step::BEAT_WORDS, prefetch += prefetch_step) {
            prefetch_lines<2, PANELS, PREFETCHES>(prefetch, stride);
            // A 16-bit panel and a tile's inputs do not fit the L1 cache together.
            if constexpr (CROSSED && LANES == 16) {
                auto now = reinterpret_cast<const char*>(step->words + word);
                prefetch_lines<1, PANELS, BEAT_LINES>(now + 4 * Step::BEAT_BYTES, stride);
            }
            UNROLL for (int p = 0; p < PANELS; p++)
                beat<ROWS, CROSSED>(dots[p], moved(step, p * stride)->words + word, x, word);
        }
        tile.prefetch = prefetch;
        UNROLL for (int i = 0; i < PANELS * ROWS * 2; i++)
            out[i / 2 / ROWS][i / 2 % ROWS][i % 2] = Bits(dots[i / 2 / ROWS][i / 2 % ROWS][i % 2]);
    }

    template <int ROWS, bool CROSSED>
    static INLINE void beat(Ints (&dots)[ROWS][2], const int32_t (*weights)[PANEL], const Inputs* x,
                            int64_t word) {
        auto at = [&](int k, int half) { return read_as<Ints>(weights[k] + half * LANES); };
        auto input = [&](int row, int k) { return Ints{} + x[row].words[word + k]; };
        // Two words crossed to one plain keep adders and multipliers equally busy. Given the
        // registers, the plain one goes between them, into sums that are not being waited for.
        constexpr bool MIXED = CROSSED && REGISTERS == 32;
        if constexpr (CROSSED) {
            Ints w[3][2];
            UNROLL for (int i = 0; i < 6; i++) w[i / 2][i % 2] = at(i / 2, i % 2);
            UNROLL for (int row = 0; row < ROWS; row++) {
                Ints first = input(row, 0), second = input(row, 1);
                int far = (row + ROWS / 2) % ROWS;
                UNROLL for (int h = 0; h < 2; h++) {
                    dots[row][h] = crossed_dot(dots[row][h], first, second, w[0][h], w[1][h]);
                    Ints& other = dots[far][h];
                    if (MIXED) other = dot(Integer{}, other, w[2][h], x[far].words[word + 2]);
                }
            }
        }
        UNROLL for (int k = MIXED ? 3 : CROSSED ? 2 : 0; k < Step::BEAT_WORDS; k++) {
            Ints low = at(k, 0), high = at(k, 1);
            UNROLL for (int row = 0; row < ROWS; row++) {
                dots[row][0] = dot(Integer{}, dots[row][0], low, x[row].words[word + k]);
                dots[row][1] = dot(Integer{}, dots[row][1], high, x[row].words[word + k]);
            }
        }
    }
};
