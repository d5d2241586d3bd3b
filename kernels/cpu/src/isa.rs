//! Which instruction sets this processor has.

use crate::matmul::MatrixUnit;
use crate::simd;
use std::fmt;

/// An instruction set that is present: only detection makes one.
#[derive(Clone, Copy)]
pub struct Isa {
    pub(crate) vectors: Proof,
    pub(crate) matrix_unit: Option<MatrixUnit>,
}

#[derive(Clone, Copy)]
pub(crate) enum Proof {
    Scalar(simd::Scalar),
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2Vnni(simd::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512<false, false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(simd::Avx512<true, false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(simd::Avx512<true, true>),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::Neon<false>),
    #[cfg(target_arch = "aarch64")]
    NeonDot(simd::Neon<true>),
}

/// Evaluates `$body` with `$s` bound to the instruction set's vector type.
macro_rules! with_simd {
    ($isa:expr, |$s:ident| $body:expr) => {
        match $isa.vectors {
            $crate::isa::Proof::Scalar($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Proof::Avx2($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Proof::Avx2Vnni($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Proof::Avx512($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Proof::Avx512Vnni($s) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Proof::Avx512Bf16($s) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Proof::Neon($s) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Proof::NeonDot($s) => $body,
        }
    };
}

/// Compiles `$body` as a function of its own with the instructions of `$s` enabled.
macro_rules! compiled {
    ($s:expr, $body:expr) => {
        $crate::simd::Simd::enter(
            $s,
            #[inline(always)]
            || $body,
        )
    };
}

/// [`with_simd`] and [`compiled`] together.
macro_rules! vectorized {
    ($isa:expr, |$s:ident| $body:expr) => {
        with_simd!($isa, |$s| compiled!($s, $body))
    };
}

impl Isa {
    pub const SCALAR: Self = Self { vectors: Proof::Scalar(simd::Scalar), matrix_unit: None };

    /// The names of all instruction sets, on any processor.
    pub const NAMES: [&str; 10] =
        ["scalar", "avx2", "avx2-vnni", "avx512", "avx512-vnni", "avx512-bf16", "amx", "neon", "neon-dot", "neon-i8mm"];

    /// Those that this processor has, slowest first.
    pub fn available() -> impl DoubleEndedIterator<Item = Self> {
        let vectors = [
            Some(Self::SCALAR.vectors),
            #[cfg(target_arch = "x86_64")]
            simd::Avx2::detect().map(Proof::Avx2),
            #[cfg(target_arch = "x86_64")]
            simd::Avx2::detect().map(Proof::Avx2Vnni),
            #[cfg(target_arch = "x86_64")]
            simd::Avx512::detect().map(Proof::Avx512),
            #[cfg(target_arch = "x86_64")]
            simd::Avx512::detect().map(Proof::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            simd::Avx512::detect().map(Proof::Avx512Bf16),
            #[cfg(target_arch = "aarch64")]
            simd::Neon::detect().map(Proof::Neon),
            #[cfg(target_arch = "aarch64")]
            simd::Neon::detect().map(Proof::NeonDot),
        ];
        let plain = vectors.into_iter().flatten().map(|vectors| Self { vectors, matrix_unit: None });
        plain.chain(MatrixUnit::detect().map(Self::with_unit))
    }

    fn with_unit(unit: MatrixUnit) -> Self {
        Self { vectors: unit.vectors(), matrix_unit: Some(unit) }
    }

    /// `amx`, with the unit's instructions given to `model`. It needs the vectors of `avx512-bf16`.
    #[cfg(target_arch = "x86_64")]
    pub fn modelled_amx(model: fn(crate::matmul::amx::Instruction)) -> Option<Self> {
        MatrixUnit::modelled(model).map(Self::with_unit)
    }

    pub fn name(self) -> &'static str {
        if self.matrix_unit.is_some() { MatrixUnit::NAME } else { self.traits().0 }
    }

    /// This instruction set's vectors alone, without its matrix unit.
    pub fn without_unit(self) -> Self {
        Self { matrix_unit: None, ..self }
    }

    /// False for ARM's kernels, which have run only under an emulator, and for AMX, which has run only against a model.
    pub(crate) fn has_run_on_hardware(self) -> bool {
        matches!(self.vectors, Proof::Scalar(_)) || cfg!(target_arch = "x86_64") && self.matrix_unit.is_none()
    }

    /// Whether it multiplies bf16 pairs, in which case bf16 weights take bf16 inputs.
    pub fn has_bf16(self) -> bool {
        self.traits().1
    }

    pub(crate) fn lanes(self) -> usize {
        self.traits().2
    }

    fn traits(self) -> (&'static str, bool, usize) {
        fn of<S: simd::Simd>(_: S) -> (&'static str, bool, usize) {
            (S::NAME, S::BF16, S::LANES)
        }
        with_simd!(self, |s| of(s))
    }
}

impl fmt::Debug for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
