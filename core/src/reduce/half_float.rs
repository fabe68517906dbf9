//! The floats of 16 bits, which collectives combine as `f32`.

#![forbid(unsafe_code)]

use half::{bf16, f16, slice::HalfFloatSliceExt};

#[derive(Clone, Copy, Debug)]
pub(crate) enum HalfFloat {
    F16,
    Bf16,
}

impl HalfFloat {
    pub(crate) fn widen(self, bits: &[u16], wide: &mut [f32]) {
        match self {
            Self::F16 => bytemuck::cast_slice::<_, f16>(bits).convert_to_f32_slice(wide),
            Self::Bf16 => bytemuck::cast_slice::<_, bf16>(bits).convert_to_f32_slice(wide),
        }
    }

    pub(crate) fn narrow(self, wide: &[f32], bits: &mut [u16]) {
        match self {
            Self::F16 => bytemuck::cast_slice_mut::<_, f16>(bits).convert_from_f32_slice(wide),
            Self::Bf16 => bytemuck::cast_slice_mut::<_, bf16>(bits).convert_from_f32_slice(wide),
        }
    }
}
