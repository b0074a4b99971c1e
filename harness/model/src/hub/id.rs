//! The ways to name a model on the Hub: `owner/name`, with `@revision`, `:QUANT` or `/file.gguf`.

/// What may come before the id, so that an address can be pasted from a browser or from another tool.
const HOSTS: [&str; 5] = ["hf://", "hf.co/", "huggingface.co/", "https://hf.co/", "https://huggingface.co/"];

/// Which GGUF model of a repository is meant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice {
    /// The one with this in its name, such as `Q4_K_M`.
    Quantization(String),
    /// The one that this path is a shard of.
    File(String),
}

/// A model's name, taken apart. Every part is safe to use in a path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelId {
    pub owner: String,
    pub name: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    pub choice: Option<Choice>,
}

impl ModelId {
    /// `None` if `spec` cannot name anything on the Hub.
    pub fn parse(spec: &str) -> Option<Self> {
        let address = HOSTS.iter().find_map(|host| spec.strip_prefix(host));
        let spec = address.map_or(spec, |address| address.trim_end_matches("?download=true"));
        let (owner, rest) = spec.split_once('/')?;
        let (name, rest) = rest.split_at(rest.find(['/', '@', ':']).unwrap_or(rest.len()));
        let in_address = ["/blob/", "/resolve/", "/tree/"].iter().find_map(|verb| rest.strip_prefix(verb));
        let (revision, rest) =
            match in_address.filter(|_| address.is_some()).or_else(|| rest.strip_prefix('@')) {
                Some(rest) => split_revision(rest),
                None => rest.rsplit_once('@').map_or(("main", rest), |(rest, revision)| (revision, rest)),
            };
        let choice = match (rest.strip_prefix(':'), rest.strip_prefix('/')) {
            (Some(quantization), _) if is_id_part(quantization) => {
                Some(Choice::Quantization(quantization.to_owned()))
            }
            (_, Some(file)) if is_gguf(file) && is_relative_path(file) => Some(Choice::File(file.to_owned())),
            _ if rest.is_empty() => None,
            _ => return None,
        };
        let is_file = |part: &str| [".json", ".safetensors", ".gguf"].iter().any(|end| part.ends_with(end));
        let is_sound =
            [owner, name].iter().all(|part| is_id_part(part) && !is_file(part)) && is_relative_path(revision);
        is_sound.then(|| Self {
            owner: owner.to_owned(),
            name: name.to_owned(),
            revision: revision.to_owned(),
            choice,
        })
    }

    /// Whether the revision is a commit's full hash, which needs no lookup.
    pub fn is_commit(&self) -> bool {
        self.revision.len() == 40 && is_hash(&self.revision)
    }
}

/// The revision that `text` starts with, and the rest. Before a file, only `refs/pr/N` may have slashes.
fn split_revision(text: &str) -> (&str, &str) {
    let own_slashes = if text.starts_with("refs/") { 2 } else { 0 };
    let before_file = || text.match_indices('/').nth(own_slashes).filter(|_| is_gguf(text)).map(|(at, _)| at);
    text.split_at(text.find(':').or_else(before_file).unwrap_or(text.len()))
}

fn is_id_part(part: &str) -> bool {
    part.starts_with(|first: char| first.is_ascii_alphanumeric())
        && part.chars().all(|each| each.is_ascii_alphanumeric() || "-_.".contains(each))
}

pub fn is_gguf(file: &str) -> bool {
    file.to_ascii_lowercase().ends_with(".gguf")
}

pub fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Whether `path` stays inside the folder that it is joined to, on every platform.
pub fn is_relative_path(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part))
        && !path.contains(['\\', ':'])
        && !path.contains(char::is_control)
}

#[cfg(test)]
mod tests {
    use super::{Choice, ModelId};

    #[test]
    fn every_spelling_gives_its_revision_and_file() {
        let (quant, file) =
            (Some(Choice::Quantization("Q4_K_M".into())), Some(Choice::File("q/x.gguf".into())));
        for (spec, revision, choice) in [
            ("a/b", "main", &None),
            ("a/b@v1.0", "v1.0", &None),
            ("a/b@refs/pr/3", "refs/pr/3", &None),
            ("a/b:Q4_K_M", "main", &quant),
            ("hf.co/a/b@v1:Q4_K_M", "v1", &quant),
            ("a/b:Q4_K_M@v1", "v1", &quant),
            ("a/b/q/x.gguf", "main", &file),
            ("a/b/q/x.gguf@v1", "v1", &file),
            ("hf://a/b@v1/q/x.gguf", "v1", &file),
            ("a/b@refs/pr/3/q/x.gguf", "refs/pr/3", &file),
            ("https://huggingface.co/a/b/resolve/v1/q/x.gguf?download=true", "v1", &file),
            ("https://huggingface.co/a/b/tree/v1", "v1", &None),
        ] {
            let expected = ModelId {
                owner: "a".into(),
                name: "b".into(),
                revision: revision.into(),
                choice: choice.clone(),
            };
            assert_eq!(ModelId::parse(spec), Some(expected), "{spec}");
        }
        for spec in
            ["a", "a/b/c", "a/x.gguf", "a/b@", "a/b:", "a/b@../c", "a/b/../x.gguf", "a/b//x.gguf", "C:/a/b"]
        {
            assert_eq!(ModelId::parse(spec), None, "{spec}");
        }
    }
}
