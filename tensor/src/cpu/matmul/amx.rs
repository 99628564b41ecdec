//! The kernel for Intel's AMX, which multiplies tiles of 16 × 16 pairs of `bf16` and sums in `f32`.

use std::arch::asm;

use super::ahead::Ahead;
use super::packed::{Kernel, Shape, Tile};

/// A tile register has this many rows, of as many lanes.
const SIDE: usize = 16;
const LANE: usize = size_of::<f32>();

/// The operand of `ldtilecfg`.
#[repr(C, align(64))]
pub(super) struct Config(pub [u8; 64]);

/// Palette 1, with all eight registers at their full size.
const CONFIG: Config = {
    let (mut bytes, mut register) = ([0; 64], 0);
    bytes[0] = 1;
    while register < 8 {
        bytes[16 + 2 * register] = (SIDE * LANE) as u8;
        bytes[48 + register] = SIDE as u8;
        register += 1;
    }
    Config(bytes)
};

/// The instructions, under Intel's names, so that tests can emulate them. Strides are in bytes.
///
/// All but the first and the last need configured registers, and those with an address need a row of
/// the register's width at each of its strides.
pub(super) trait Instructions {
    unsafe fn ldtilecfg(&mut self, config: &Config);
    unsafe fn tilezero<const T: usize>(&mut self);
    unsafe fn tileloadd<const T: usize>(&mut self, from: *const f32, stride: usize);
    unsafe fn tilestored<const T: usize>(&mut self, to: *mut f32, stride: usize);
    unsafe fn tdpbf16ps<const C: usize, const A: usize, const B: usize>(&mut self);
    fn tilerelease(&mut self);
}

/// Proof that the processor has the instructions, and that this process may use them.
#[derive(Clone, Copy)]
pub(super) struct Amx(());

impl Amx {
    pub fn detect() -> Option<Self> {
        use std::arch::x86_64::{__cpuid_count, _xgetbv};
        const TILE_AND_BF16: u32 = 1 << 24 | 1 << 22;
        const CONFIG_AND_DATA: u64 = 1 << 17 | 1 << 18;
        const PALETTES: u32 = 0x1d;
        let is_present = is_x86_feature_detected!("xsave")
            && __cpuid_count(0, 0).eax >= PALETTES
            && __cpuid_count(7, 0).edx & TILE_AND_BF16 == TILE_AND_BF16
            // SAFETY: `xsave` has been detected, which brings this instruction.
            && unsafe { _xgetbv(0) } & CONFIG_AND_DATA == CONFIG_AND_DATA;
        // A virtual machine may show the flags and no palette, and then `ldtilecfg` faults.
        let has_room = || {
            let palette = __cpuid_count(PALETTES, 1);
            let [bytes, registers, rows] =
                [palette.ebx, palette.ebx >> 16, palette.ecx].map(|bits| bits as u16 as usize);
            bytes >= SIDE * LANE && registers >= 8 && rows >= SIDE
        };
        (is_present && has_room() && is_granted()).then_some(Self(()))
    }
}

/// Asks for the tile state, for all threads. Linux kills a process that uses it without asking. It
/// refuses before version 5.16, and if a thread has a signal stack that is too small for the state.
#[cfg(target_os = "linux")]
fn is_granted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: this request takes no pointer.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_granted() -> bool {
    false
}

// The compiler never uses tile registers, so they keep their values from one `asm!` to the next.
impl Instructions for Amx {
    #[inline(always)]
    unsafe fn ldtilecfg(&mut self, config: &Config) {
        // SAFETY: `self` proves the instruction, which reads 64 bytes.
        unsafe { asm!("ldtilecfg [{}]", in(reg) config, options(nostack, readonly)) };
    }

    #[inline(always)]
    unsafe fn tilezero<const T: usize>(&mut self) {
        // SAFETY: the caller has configured the register.
        unsafe { asm!("tilezero tmm{}", const T, options(nostack, nomem)) };
    }

    #[inline(always)]
    unsafe fn tileloadd<const T: usize>(&mut self, from: *const f32, stride: usize) {
        // SAFETY: the caller has configured the register, and has its rows.
        unsafe {
            asm!("tileloadd tmm{}, [{} + {} * 1]", const T, in(reg) from, in(reg) stride, options(nostack, readonly));
        }
    }

    #[inline(always)]
    unsafe fn tilestored<const T: usize>(&mut self, to: *mut f32, stride: usize) {
        // SAFETY: the caller has configured the register, and has room for its rows.
        unsafe {
            asm!("tilestored [{} + {} * 1], tmm{}", in(reg) to, in(reg) stride, const T, options(nostack));
        }
    }

    #[inline(always)]
    unsafe fn tdpbf16ps<const C: usize, const A: usize, const B: usize>(&mut self) {
        // SAFETY: the caller has configured the registers.
        unsafe {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const C, const A, const B, options(nostack, nomem));
        }
    }

    #[inline(always)]
    fn tilerelease(&mut self) {
        // SAFETY: `self` proves the instruction, which needs nothing else.
        unsafe { asm!("tilerelease", options(nostack, nomem)) };
    }
}

/// This thread's tile registers, configured. Releasing them keeps its context switches cheap.
pub(super) struct Tiles<I: Instructions>(I);

impl<I: Instructions> Tiles<I> {
    /// # Safety
    /// Until it is dropped, it must stay on this thread, where nothing else may use the registers.
    pub unsafe fn new(mut instructions: I) -> Self {
        // SAFETY: the configuration is valid.
        unsafe { instructions.ldtilecfg(&CONFIG) };
        Self(instructions)
    }
}

impl<I: Instructions> Drop for Tiles<I> {
    fn drop(&mut self) {
        self.0.tilerelease();
    }
}

impl<I: Instructions> Kernel for Tiles<I> {
    fn shape(&self) -> Shape {
        let (most, unit) = ([2 * SIDE; 2], [2 * SIDE, 2 * SIDE, SIDE]);
        // Sums that began from those in memory would round otherwise than those of a ragged tile.
        Shape { terms: 2, most, unit, block: [2 * SIDE, 512], can_add: false }
    }

    /// Registers 0 to 3 hold two by two tiles of sums, 4 and 5 rows of `a`, and 6 and 7 columns of `b`.
    unsafe fn multiply(&mut self, tile: &Tile, ahead: &mut Ahead) {
        let &Tile { steps, a: (a, pitch), b, c: (c, spread), .. } = tile;
        let (unit, breadth) = (&mut self.0, 2 * SIDE);
        // SAFETY: the registers are configured, and each covers a quarter or a half of the tile.
        unsafe {
            unit.tilezero::<0>();
            unit.tilezero::<1>();
            unit.tilezero::<2>();
            unit.tilezero::<3>();
            for step in (0..steps).step_by(SIDE) {
                // Registers are not renamed, so each load comes as late as it can.
                unit.tileloadd::<4>(a.add(step), pitch * LANE);
                unit.tileloadd::<6>(b.add(step * breadth), breadth * LANE);
                unit.tdpbf16ps::<0, 4, 6>();
                unit.tileloadd::<7>(b.add(step * breadth + SIDE), breadth * LANE);
                unit.tdpbf16ps::<1, 4, 7>();
                unit.tileloadd::<5>(a.add(SIDE * pitch + step), pitch * LANE);
                unit.tdpbf16ps::<2, 5, 6>();
                unit.tdpbf16ps::<3, 5, 7>();
                // Eight tiles then bring in a whole strip.
                (0..4).for_each(|_| ahead.advance());
            }
            let sums = [0, SIDE, SIDE * spread, SIDE * spread + SIDE].map(|at| c.add(at));
            unit.tilestored::<0>(sums[0], spread * LANE);
            unit.tilestored::<1>(sums[1], spread * LANE);
            unit.tilestored::<2>(sums[2], spread * LANE);
            unit.tilestored::<3>(sums[3], spread * LANE);
        }
    }
}
