//! The unit for matrices that some processors have beside their vectors.

use super::job::{Job, TileRow};
use super::{Workspace, by_panel, direct};
use crate::isa::Proof;
use tare_quant::Format;

#[cfg(target_arch = "x86_64")]
mod own {
    use super::*;
    use crate::matmul::amx::{self, Amx, Beside, Instruction, OnTiles};
    use crate::matmul::arithmetic::has_half_groups;
    use tare_quant::Form;

    #[derive(Clone, Copy)]
    pub(crate) struct MatrixUnit(Beside, Amx);

    impl MatrixUnit {
        pub const NAME: &str = "amx";

        pub fn detect() -> Option<Self> {
            Some(Self(Beside::detect()?, Amx::detect()?))
        }

        pub fn modelled(model: fn(Instruction)) -> Option<Self> {
            Some(Self(Beside::detect()?, Amx::modelled(model)))
        }

        pub fn vectors(self) -> Proof {
            Proof::Avx512Bf16(self.0)
        }

        /// Returns false, having done nothing, where the vectors are to do it.
        pub(in crate::matmul) fn multiply<F: Format>(
            self,
            job: &Job,
            workspace: &mut Workspace,
            out: &mut [TileRow],
        ) -> bool {
            let Self(s, amx) = self;
            let Workspace { panel, packed, buffers } = workspace;
            if const { matches!(F::FORM, Form::Bf16) } {
                compiled!(s, amx::multiply_bf16(s, amx, job, buffers, packed, out));
            } else if const { F::FORM.is_integer() && !has_half_groups::<F>() } && out.len() >= amx::FEWEST_TOKENS {
                let tiles = OnTiles::new::<F>(amx, buffers);
                compiled!(s, by_panel::multiply::<_, F, _>(s, tiles, job, panel, packed, out));
            } else if const { matches!(F::FORM, Form::Int8By256) } {
                // The vectors' own totals are floats, which could differ in their last bit from the unit's whole numbers.
                direct::multiply::<_, F>(s, job, packed, out);
            } else {
                return false;
            }
            true
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod own {
    use super::*;
    use crate::matmul::i8mm::{Beside, I8mm};

    #[derive(Clone, Copy)]
    pub(crate) struct MatrixUnit(Beside, I8mm);

    impl MatrixUnit {
        pub const NAME: &str = "neon-i8mm";

        pub fn detect() -> Option<Self> {
            Some(Self(Beside::detect()?, I8mm::detect()?))
        }

        pub fn vectors(self) -> Proof {
            Proof::NeonDot(self.0)
        }

        /// Returns false, having done nothing, where the vectors are to do it.
        pub(in crate::matmul) fn multiply<F: Format>(
            self,
            job: &Job,
            workspace: &mut Workspace,
            out: &mut [TileRow],
        ) -> bool {
            let Self(s, i8mm) = self;
            if const { F::FORM.is_integer() } && out.len() > direct::round_tokens::<Beside, F>() {
                let Workspace { panel, packed } = workspace;
                compiled!(s, by_panel::multiply::<_, F, _>(s, i8mm, job, panel, packed, out));
                return true;
            }
            false
        }
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod own {
    use super::*;

    #[derive(Clone, Copy)]
    pub(crate) enum MatrixUnit {}

    impl MatrixUnit {
        pub const NAME: &str = "";

        pub fn detect() -> Option<Self> {
            None
        }

        pub fn vectors(self) -> Proof {
            match self {}
        }

        pub(in crate::matmul) fn multiply<F: Format>(self, _: &Job, _: &mut Workspace, _: &mut [TileRow]) -> bool {
            match self {}
        }
    }
}

pub(crate) use own::MatrixUnit;
