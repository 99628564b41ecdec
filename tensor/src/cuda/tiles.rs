//! The shapes of the tuned attention's blocks, as `kernels/tuned/tiles.cu` describes them.
//!
//! They follow from counts of registers and shared memory. No GPU has timed them.

/// The widest heads that tiles come for. Narrower ones are filled up with zeros.
pub(super) const HEADS: [usize; 2] = [64, 128];

#[derive(Clone, Copy)]
pub(super) struct Shape {
    /// The macro that stands for it in the kernels.
    name: &'static str,
    warps: usize,
    strips: usize,
    step: usize,
    resident: usize,
    /// How many tiles of rows a block keeps, and how many ranges or statistics.
    kept: usize,
    notes: usize,
    head: usize,
}

impl Shape {
    pub fn forward(head: usize, architecture: u32) -> Self {
        // Two blocks are to fit in a multiprocessor's shared memory, so that one can multiply while
        // the other waits. That is 228 KiB from sm_90 to sm_110, 164 on sm_80, and 100 on the rest.
        let is_roomy = (90..120).contains(&architecture) || architecture == 80 && head == 64;
        let step = if is_roomy { 64 } else { 32 };
        Self { name: "FORWARD", warps: 4, strips: 2, step, resident: 2, kept: 1, notes: 128, head }
    }

    pub fn query_grad(head: usize, architecture: u32) -> Self {
        let (forward, resident) = (Self::forward(head, architecture), 2 + usize::from(head == 64));
        Self { name: "QUERY_GRAD", strips: 1, resident, kept: 2, notes: 64, ..forward }
    }

    pub fn key_grad(head: usize, architecture: u32) -> Self {
        let forward = Self::forward(head, architecture);
        Self { name: "KEY_GRAD", strips: 1, kept: 2, notes: 2 * forward.step, ..forward }
    }

    pub fn decode(head: usize, architecture: u32) -> Self {
        let forward = Self::forward(head, architecture);
        Self { name: "DECODE", warps: 1, strips: 1, step: 32, resident: 1, notes: 16, ..forward }
    }

    pub fn rows(&self) -> usize {
        16 * self.warps * self.strips
    }

    pub fn threads(&self) -> usize {
        32 * self.warps
    }

    /// A wrong count fails to compile.
    pub fn shared_bytes(&self) -> usize {
        (self.kept * self.rows() + 4 * self.step) * self.head * 2 + self.notes * 8
    }

    /// What the kernels for heads of up to `head` must be told.
    pub fn defines(head: usize, architecture: u32) -> String {
        let shapes = [Self::forward, Self::query_grad, Self::key_grad, Self::decode].map(|shape| {
            let shape @ Self { name, warps, strips, step, resident, .. } =
                shape(head, architecture);
            format!(
                "#define {name} {warps}, {strips}, {step}, {resident}, {}\n",
                shape.shared_bytes()
            )
        });
        format!("#define HEAD {head}\n{}", shapes.concat())
    }
}
