//! The `bf16` instructions in plain code, as Intel's manual defines them. A fault is a panic.

use bytemuck::cast;
use pulp::{Scalar512b, f32x16};

use super::amx::{Config, Instructions};
use super::vectors::Arithmetic;

/// A subnormal number counts as zero, going in and coming out.
fn flushed(x: f32) -> f32 {
    if x.is_subnormal() { 0f32.copysign(x) } else { x }
}

/// `sum` plus the product of the low (0) or the high (1) halves of two lanes.
fn add_product(sum: f32, half: usize, a: u32, b: u32) -> f32 {
    let [a, b] = [a, b].map(|lane| flushed(f32::from_bits(lane >> (16 * half) << 16)));
    flushed(a.mul_add(b, flushed(sum)))
}

/// `vdpbf16ps`, on vectors as wide as those of AVX-512.
#[derive(Clone, Copy)]
pub(super) struct Pairs;

impl Arithmetic for Pairs {
    type Simd = Scalar512b;
    const TERMS: usize = 2;

    fn simd(self) -> Scalar512b {
        Scalar512b
    }

    fn enable(self, work: impl FnOnce()) {
        work();
    }

    #[inline(never)]
    fn multiply_add(self, a: f32x16, b: f32x16, sum: f32x16) -> f32x16 {
        let (a, b, sum): ([u32; 16], [u32; 16], [f32; 16]) = (cast(a), cast(b), cast(sum));
        let lane = |i: usize| add_product(add_product(sum[i], 1, a[i], b[i]), 0, a[i], b[i]);
        cast(std::array::from_fn::<_, 16, _>(lane))
    }
}

/// The tile registers of AMX, each as rows of lanes. One that is not configured has no rows.
#[derive(Default)]
pub(super) struct Amx([Vec<Vec<u32>>; 8]);

impl Amx {
    fn register(&mut self, number: usize) -> &mut [Vec<u32>] {
        assert!(!self.0[number].is_empty(), "#UD: tmm{number} is not configured");
        &mut self.0[number]
    }
}

impl Instructions for Amx {
    unsafe fn ldtilecfg(&mut self, Config(bytes): &Config) {
        assert_eq!(bytes[..2], [1, 0], "#GP: the palette, and the row to restart from");
        let mut reserved = bytes[2..16].iter().chain(&bytes[32..48]).chain(&bytes[56..]);
        assert!(reserved.all(|&byte| byte == 0), "#GP: a reserved byte is set");
        self.0 = std::array::from_fn(|i| {
            let width = usize::from(u16::from_le_bytes([bytes[16 + 2 * i], bytes[17 + 2 * i]]));
            let rows = usize::from(bytes[48 + i]);
            assert!(width <= 64 && rows <= 16 && (width == 0) == (rows == 0), "#GP: tmm{i}");
            assert!(width.is_multiple_of(4), "#UD: the rows of tmm{i} are not whole lanes");
            vec![vec![0; width / 4]; rows]
        });
    }

    unsafe fn tilezero<const T: usize>(&mut self) {
        self.register(T).iter_mut().for_each(|row| row.fill(0));
    }

    unsafe fn tileloadd<const T: usize>(&mut self, from: *const f32, stride: usize) {
        for (i, row) in self.register(T).iter_mut().enumerate() {
            for (j, lane) in row.iter_mut().enumerate() {
                // SAFETY: the caller has a row at each stride.
                *lane = unsafe { from.byte_add(i * stride).add(j).cast::<u32>().read_unaligned() };
            }
        }
    }

    unsafe fn tilestored<const T: usize>(&mut self, to: *mut f32, stride: usize) {
        for (i, row) in self.register(T).iter().enumerate() {
            for (j, &lane) in row.iter().enumerate() {
                // SAFETY: the caller has room for a row at each stride.
                unsafe { to.byte_add(i * stride).add(j).cast::<u32>().write_unaligned(lane) };
            }
        }
    }

    unsafe fn tdpbf16ps<const C: usize, const A: usize, const B: usize>(&mut self) {
        let [c, a, b] = self.0.get_disjoint_mut([C, A, B]).expect("#UD: a register comes twice");
        assert!(!c.is_empty() && c.len() == a.len(), "#UD: the rows of tmm{C} and tmm{A}");
        assert!(a[0].len() == b.len() && b[0].len() == c[0].len(), "#UD: the size of tmm{B}");
        for (sums, a) in c.iter_mut().zip(&*a) {
            for (n, sum) in sums.iter_mut().enumerate() {
                // The even and the odd terms are summed apart, and then added to the register.
                let [even, odd] = [0, 1].map(|half| {
                    a.iter().zip(&*b).fold(0.0, |sum, (&a, b)| add_product(sum, half, a, b[n]))
                });
                *sum = flushed(flushed(f32::from_bits(*sum)) + flushed(even + odd)).to_bits();
            }
        }
    }

    fn tilerelease(&mut self) {
        *self = Self::default();
    }
}
