// What a decode kernel knows at compile time. `Config` is written by the host's `DecodeTraits`.
#pragma once

#include "common/traits.cuh"

template <class Config>
struct DecodeTraits : AttentionTraits<Config> {
  static constexpr bool QUANTIZED = Config::CACHE_BYTES == 1;
  // The element type of the products. Both 8-bit types widen to fp16 exactly, and most cheaply.
  struct Operand {
    static constexpr bool BF16 = Config::BF16 && !QUANTIZED;
  };
  static constexpr int RESCALE_THRESHOLD = Operand::BF16 ? 24 : 14;

  static constexpr int K_BYTES = Config::HEAD_SIZE * Config::CACHE_BYTES;  // of one key
  static constexpr int V_BYTES = Config::VALUE_HEAD_SIZE * Config::CACHE_BYTES;
  static constexpr int K_PANELS = (K_BYTES + 127) / 128, V_PANELS = (V_BYTES + 127) / 128;
  static constexpr int PANEL_BYTES = Config::WARP_KEYS * 128;

  // The widest heads would not fit the registers. So only 8 rows are taken, and *folded*: the lower
  // 8 rows of Q and of the output hold the second half of the upper rows' columns.
  static constexpr bool FOLDED = Config::DECODE_ROWS == 8;
  // A step is 16 columns.
  static constexpr int K_STEPS = (Config::HEAD_SIZE + 15) / 16;
  static constexpr int V_STEPS = (Config::VALUE_HEAD_SIZE + 15) / 16;
  static constexpr int Q_STEPS = FOLDED ? (K_STEPS + 3) / 4 * 2 : K_STEPS;  // an 8-bit load has two
  static constexpr int OUT_STEPS = FOLDED ? (V_STEPS + 1) / 2 : V_STEPS;
  // Where Q and the output would take over 144 registers, Q waits in the warp's idle partial.
  static constexpr int STASHED_STEPS =
      Q_STEPS + 2 * OUT_STEPS <= 36 ? 0 : Q_STEPS < OUT_STEPS ? Q_STEPS : OUT_STEPS;
};
