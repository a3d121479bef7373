// The linear kernel's arguments, in a header so that the MoE kernel can call it.
#pragma once

#include "activation.h"
#include "panels.h"

struct Linear {
    Matrix out;  // its rows hold whole panels
    Matrix x;
    const PackedWeights* weights;
    const float* bias;  // in the order of the panels' outputs, or null
    Activation activation;
    int64_t gated;  // a panel is LANES gates and their ups, and gives activation(gate) * up

    void run(ThreadPool& pool) const;
};
