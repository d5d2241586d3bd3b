//! AMX's eight tile registers, each of up to 16 rows of 16 words.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, _xgetbv};
use std::sync::LazyLock;

/// The rows of a register, and the words in each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub rows: usize,
    pub words: usize,
}

impl Shape {
    pub const FULL: Self = Self { rows: 16, words: 16 };
}

/// What the words of a product's two factors hold.
#[derive(Clone, Copy, Debug)]
pub enum Factors {
    SignedBytes,
    SignedByUnsignedBytes,
    Bf16Pairs,
}

/// An instruction, as it is given to a model of the unit. Strides are in bytes.
pub enum Instruction<'a> {
    Configure([Shape; 8]),
    Zero { register: usize },
    Load { register: usize, from: &'a [u8], stride: usize },
    Store { register: usize, to: &'a mut [u8], stride: usize },
    Multiply { factors: Factors, sums: usize, left: usize, right: usize },
    Release,
}

/// Proof that this process may use the unit, or else a model that stands in for it.
#[derive(Clone, Copy)]
pub(crate) struct Amx(Option<fn(Instruction)>);

impl Amx {
    pub fn detect() -> Option<Self> {
        static IS_USABLE: LazyLock<bool> = LazyLock::new(|| is_present() && is_permitted());
        IS_USABLE.then_some(Self(None))
    }

    pub fn modelled(model: fn(Instruction)) -> Self {
        Self(Some(model))
    }
}

fn is_present() -> bool {
    const BF16_TILE_AND_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
    const CONFIGURATION_AND_DATA: u64 = 1 << 17 | 1 << 18;
    // With AVX-512, there is a seventh leaf, and the system has turned XSAVE on.
    is_x86_feature_detected!("avx512f")
        && __cpuid_count(7, 0).edx & BF16_TILE_AND_INT8 == BF16_TILE_AND_INT8
        // SAFETY: XSAVE is on.
        && unsafe { _xgetbv(0) } & CONFIGURATION_AND_DATA == CONFIGURATION_AND_DATA
}

/// Linux stops a process that touches the registers without having asked. One request serves all threads.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes two numbers, and touches none of our memory.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

/// This thread's registers, from their configuration until this is dropped. A thread has one of these at a time.
pub(super) struct Registers {
    model: Option<fn(Instruction)>,
    shapes: [Shape; 8],
}

impl Registers {
    pub fn new(Amx(model): Amx, shapes: [Shape; 8]) -> Self {
        // The first palette, then from byte 16 each register's bytes a row, and from byte 48 its rows.
        let mut configuration = [0u8; 64];
        configuration[0] = 1;
        for (register, shape) in shapes.iter().enumerate() {
            assert!((1..=16).contains(&shape.rows) && (1..=16).contains(&shape.words));
            configuration[16 + 2 * register] = 4 * shape.words as u8;
            configuration[48 + register] = shape.rows as u8;
        }
        match model {
            Some(model) => model(Instruction::Configure(shapes)),
            // SAFETY: with no model the unit may be used, and the instruction reads these 64 bytes.
            None => unsafe {
                asm!("ldtilecfg [{}]", in(reg) &configuration, options(nostack, readonly, preserves_flags))
            },
        }
        Self { model, shapes }
    }

    #[inline(always)]
    fn check_room(&self, register: usize, bytes: usize, stride: usize) {
        let Shape { rows, words } = self.shapes[register];
        assert!((rows - 1) * stride + 4 * words <= bytes);
    }

    #[inline(always)]
    pub fn zero<const R: usize>(&mut self) {
        match self.model {
            Some(model) => model(Instruction::Zero { register: R }),
            // SAFETY: the registers are configured, and the compiler keeps nothing in them.
            None => unsafe { asm!("tilezero tmm{}", const R, options(nostack, nomem, preserves_flags)) },
        }
    }

    #[inline(always)]
    pub fn load<const R: usize>(&mut self, from: &[u8], stride: usize) {
        self.check_room(R, from.len(), stride);
        match self.model {
            Some(model) => model(Instruction::Load { register: R, from, stride }),
            // SAFETY: as for `zero`, and `from` holds all of the rows.
            None => unsafe {
                asm!(
                    "tileloadd tmm{}, [{} + {} * 1]",
                    const R, in(reg) from.as_ptr(), in(reg) stride, options(nostack, readonly, preserves_flags)
                );
            },
        }
    }

    #[inline(always)]
    pub fn store<const R: usize>(&mut self, to: &mut [u8], stride: usize) {
        self.check_room(R, to.len(), stride);
        match self.model {
            Some(model) => model(Instruction::Store { register: R, to, stride }),
            // SAFETY: as for `zero`, and `to` holds all of the rows.
            None => unsafe {
                asm!(
                    "tilestored [{} + {} * 1], tmm{}",
                    in(reg) to.as_mut_ptr(), in(reg) stride, const R, options(nostack, preserves_flags)
                );
            },
        }
    }

    /// Adds to word `n` of row `m` of the sums the products of row `m` on the left with the `n`th word of each row on the right.
    #[inline(always)]
    pub fn multiply<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(&mut self, factors: Factors) {
        if let Some(model) = self.model {
            return model(Instruction::Multiply { factors, sums: SUMS, left: LEFT, right: RIGHT });
        }
        macro_rules! by {
            ($name:literal) => {
                // SAFETY: as for `zero`. Shapes that do not agree would stop the process, and harm no memory.
                unsafe {
                    asm!(
                        concat!($name, " tmm{}, tmm{}, tmm{}"),
                        const SUMS, const LEFT, const RIGHT, options(nostack, nomem, preserves_flags)
                    )
                }
            };
        }
        match factors {
            Factors::SignedBytes => by!("tdpbssd"),
            Factors::SignedByUnsignedBytes => by!("tdpbsud"),
            Factors::Bf16Pairs => by!("tdpbf16ps"),
        }
    }
}

/// Registers in use make every switch of threads save 8 KB, and hold the core out of its deepest sleep.
impl Drop for Registers {
    fn drop(&mut self) {
        match self.model {
            Some(model) => model(Instruction::Release),
            // SAFETY: as for `zero`.
            None => unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) },
        }
    }
}
