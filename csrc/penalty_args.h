// The inputs and outputs of every back end of the Laplacian penalty. For each member,
//
//   d_ij  = |z_i - z_j|
//   sigma = bandwidth * (mean of d_ij over i != j)   if relative, else bandwidth
//   A_ij  = exp(-d_ij^2 / (2 sigma^2))               (1 when all rows coincide)
//   value = sum_ij A_ij |h_i - h_j|^2 / (2 b^2)
//
// Arrays are contiguous, and outputs are overwritten. A member with a non-finite input, or with a
// bandwidth that is not positive and finite, gets NaN in all its outputs.
//
// With a mask, a member's outputs are those of its unmasked rows, and b above is their count.
// Masked rows may hold any value, and their dz and dh are always 0, also in a member that gets NaN.
// With fewer than two unmasked rows, the outputs are 0 unless the rule above makes them NaN.
#pragma once

#include <cstdint>

namespace lite {

template <class T>
struct PenaltyArgs {
  std::int64_t member_count, b, r, m;  // member_count, b >= 1; r, m >= 0
  const T* z;                          // (members, b, r)
  const T* h;                          // (members, b, m)
  const T* bandwidths;                 // (members), or null when all members use `bandwidth`
  double bandwidth;
  bool relative;
  T* value;                             // (members)
  T* dz;                                // (members, b, r)
  T* dh;                                // (members, b, m)
  T* dbandwidth;                        // (members); null to skip all three gradients
  const unsigned char* mask = nullptr;  // (members, b), 0 for a masked row; null for none
};

}  // namespace lite
