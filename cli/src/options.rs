//! The library's messages name its methods. A user of the command is told the options instead.

use shardwise::{Error, ErrorKind};

/// What the library says, and what stands for it here.
const OPTIONS: [(&str, &str); 13] = [
    ("Export::overwrite", "--overwrite"),
    ("Parallelism::compute_dtype", "--compute-dtype"),
    ("LanguageModel::adapt", "--adapter and the options of LoRA"),
    ("Pipeline::micro_batches", "--micro-batches"),
    ("Search::All", "--search all"),
    ("Train::epochs", "--epochs"),
    ("Train::new", "--seq-len"),
    ("Train::router_loss", "--router-loss"),
    ("Train::shuffle", "--shuffle and --seed"),
    ("Train::clip", "--clip"),
    ("Train::weight_decay", "--weight-decay"),
    ("the dtype of Pretrained::load", "--dtype"),
    (", and integers need Weights::dtype", ""),
];

pub fn in_place_of_methods(error: Error) -> Error {
    if error.kind() != ErrorKind::Usage {
        return error;
    }
    let reword = |text: String, (method, option): &(&str, &str)| text.replace(method, option);
    Error::new(ErrorKind::Usage, OPTIONS.iter().fold(error.message().to_owned(), reword))
}
