//! The kernel of a chain of pointwise operators, which is written for each chain.

use std::collections::HashSet;
use std::fmt::Write;
use std::sync::{LazyLock, Mutex};

use super::source::File;
use super::walk::{PACK_BYTES, Walk};
use super::{Gpu, lock};
use crate::chain::{Chain, Link};
use crate::{Binary, DType, Result, Tensor, Unary};

const OPERANDS: usize = Chain::MOST_OPERANDS;

pub(super) unsafe fn run(
    gpu: &Gpu,
    chain: &Chain,
    results: &[&Tensor],
    operands: &[&Tensor],
) -> Result<()> {
    let walk =
        Walk::<OPERANDS>::of(std::array::from_fn(|at| *operands.get(at).unwrap_or(&operands[0])));
    let width =
        PACK_BYTES / results.iter().chain(operands).map(|x| x.dtype.size()).fold(2, usize::max);
    let packs = walk.in_packs(width).filter(|_| results.iter().all(|out| out.is_aligned()));
    let (walk, width) = packs.map_or((walk, 1), |packs| (packs, width));
    let mut launch = gpu.kernel(file(chain, width), DType::F32, c"chain").with(&walk);
    for &tensor in results.iter().chain(operands) {
        launch = launch.with(tensor);
    }
    for (link, _) in &chain.values {
        if let &Link::Constant(value) = link {
            launch = launch.with(f64::from(value));
        }
    }
    // SAFETY: these are the parameters that `text` declares, and the caller vouches for the tensors.
    unsafe { launch.over_threads(walk.count()) }
}

/// A chain that has each kind of link.
pub(super) fn example() -> File {
    let mut chain = Chain::default();
    let [x, y] = [DType::BF16, DType::F32].map(|dtype| chain.push(Link::Operand, dtype));
    let (zero, gate) = (
        chain.push(Link::Constant(0.0), DType::F32),
        chain.push(Link::Unary(Unary::Silu, x), DType::BF16),
    );
    let is_positive = chain.push(Link::Binary(Binary::Gt, y, zero), DType::Bool);
    let chosen = chain.push(Link::Select(is_positive, gate, x), DType::BF16);
    chain.results = vec![is_positive, chain.push(Link::Cast(chosen), DType::F16)];
    file(&chain, 4)
}

/// Chains that differ only in their shapes and constants share one.
fn file(chain: &Chain, width: usize) -> File {
    // A text stays for the life of the process, as its kernel does.
    static TEXTS: LazyLock<Mutex<HashSet<&str>>> = LazyLock::new(Mutex::default);
    let (text, mut texts) = (text(chain, width), lock(&TEXTS));
    let text = texts.get(&text[..]).copied().unwrap_or_else(|| text.leak());
    texts.insert(text);
    File::Chain(text)
}

/// A thread takes `width` neighbours at a time.
fn text(chain: &Chain, width: usize) -> String {
    let [mut results, mut operands, mut constants, mut loads, mut body, mut stores] =
        <[String; 6]>::default();
    let mut count = 0;
    for (at, &(link, dtype)) in chain.values.iter().enumerate() {
        let value = match link {
            Link::Operand => {
                let _ = write!(operands, ", const {dtype:?}* x{at}");
                let _ =
                    writeln!(loads, "const auto in{at} = take<{width}>(x{at}, walk, at, {count});");
                count += 1;
                let _ = writeln!(body, "const F32 v{at} = load(in{at}.of[j]);");
                continue;
            }
            Link::Constant(_) => {
                let _ = write!(constants, ", F64 c{at}");
                format!("F32(c{at})")
            }
            Link::Cast(x) => format!("v{x}"),
            Link::Unary(op, x) => format!("apply({}, v{x})", op as u64),
            Link::Binary(op, a, b) => format!("apply({}, v{a}, v{b})", op as u64),
            Link::Select(condition, a, b) => format!("v{condition} != 0 ? v{a} : v{b}"),
        };
        let _ = writeln!(body, "const F32 v{at} = rounded<{dtype:?}>({value});");
    }
    for (&at, dtype) in chain.results.iter().zip(chain.result_dtypes()) {
        let _ = write!(results, ", Lanes<{dtype:?}, {width}>* y{at}");
        let _ = writeln!(loads, "Lanes<{dtype:?}, {width}> out{at};");
        let _ = writeln!(body, "store(out{at}.of[j], v{at});");
        let _ = writeln!(stores, "y{at}[i] = out{at};");
    }
    format!(
        "KERNEL_OF(256, 2) chain(Walk<{OPERANDS}> walk{results}{operands}{constants}) {{\n\
         FOR_THREADS(i, walk.count) {{\nconst auto at = walk.at(i);\n{loads}UNROLLED(j, {width}) {{\n{body}}}\n{stores}}}\n}}\n"
    )
}
