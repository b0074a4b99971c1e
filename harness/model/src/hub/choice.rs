//! Picks one GGUF model among the files of a repository.

use std::collections::BTreeSet;

use super::id::is_gguf;
use crate::folder::ShardName;

/// How many files a message lists.
const MAX_LISTED: usize = 30;

/// The first shard of the only model that has `quantization` in its name, or else what a user should be told.
///
/// Nothing is picked by default from several, as a trace can be judged only against the weights that made it.
pub fn pick(files: &[String], quantization: Option<&str>) -> Result<String, String> {
    let models = models(files);
    let matching =
        Vec::from_iter(models.iter().filter(|file| quantization.is_none_or(|word| has_word(file, word))));
    let listed = |files: Vec<&String>| {
        let names = Vec::from_iter(files.iter().take(MAX_LISTED).map(|file| file.as_str())).join(", ");
        let more = if files.len() > MAX_LISTED { " and more" } else { "" };
        format!("name one as owner/name:QUANT or owner/name/FILE, from {names}{more}")
    };
    match matching[..] {
        [only] => Ok(only.clone()),
        [] if models.is_empty() => {
            Err("its Hugging Face repository has no GGUF model; check the name".to_owned())
        }
        [] => Err(format!(
            "its Hugging Face repository has no such GGUF model; {}",
            listed(models.iter().collect())
        )),
        _ => Err(format!("its Hugging Face repository has several GGUF models; {}", listed(matching))),
    }
}

/// The first shard of each model. Vision projectors and importance matrices are GGUF files too, but no models.
pub fn models(files: &[String]) -> BTreeSet<String> {
    let is_model = |file: &&String| is_gguf(file) && !has_word(file, "mmproj") && !is_importance_matrix(file);
    files.iter().filter(is_model).filter_map(|file| shards(file).into_iter().next()).collect()
}

/// A model that was quantized with an importance matrix may have that word in its name too, but also has its type.
fn is_importance_matrix(file: &str) -> bool {
    let name = file.to_ascii_lowercase();
    let has_type = name.as_bytes().windows(2).any(|pair| pair[0] == b'q' && pair[1].is_ascii_digit());
    name.contains("imatrix") && !has_type
}

/// All the shards of the model that `file` is one of.
pub fn shards(file: &str) -> Vec<String> {
    ShardName::parse(file).map_or_else(|| vec![file.to_owned()], |name| name.all().collect())
}

/// Whether `word` is in `file` in either case, and whole: `Q4_K` is not in `Q4_K_M`, nor `F16` in `BF16`.
fn has_word(file: &str, word: &str) -> bool {
    let (file, word) = (file.to_ascii_lowercase(), word.to_ascii_lowercase());
    file.match_indices(&word).any(|(at, _)| {
        !file[..at].ends_with(|before: char| before.is_ascii_alphanumeric())
            && !file[at + word.len()..]
                .starts_with(|after: char| after.is_ascii_alphanumeric() || after == '_')
    })
}

#[cfg(test)]
mod tests {
    use super::pick;

    #[test]
    fn a_quantization_is_matched_whole() {
        let files = [
            "README.md",
            "m-Q4_K.gguf",
            "m-Q4_K_M.gguf",
            "m.f16.gguf",
            "m-BF16.gguf",
            "mmproj-F16.gguf",
            "Q8_0/m-Q8_0-00002-of-00002.gguf",
            "Q8_0/m-Q8_0-00001-of-00002.gguf",
            "m-IQ2_M-imatrix.gguf",
        ]
        .map(str::to_owned);
        for (word, index) in
            [("q4_k", 1), ("Q4_K_M", 2), ("F16", 3), ("Q8_0", 7), ("IQ2_M", 8), ("m-BF16.gguf", 4)]
        {
            assert_eq!(pick(&files, Some(word)).as_ref(), Ok(&files[index]), "{word}");
        }
        assert!(pick(&files, Some("Q2_M")).is_err_and(|problem| problem.contains("m-Q4_K_M.gguf")));
        assert!(pick(&files, None).is_err_and(|problem| problem.contains("several")));
        let one = ["imatrix_m.gguf", "m.gguf", "mmproj-m.gguf"].map(str::to_owned);
        assert_eq!(pick(&one, None).as_deref(), Ok("m.gguf"));
    }
}
