//! Puts users' text into a command that a report prints.

/// `word` as this system's shell takes it.
pub fn quoted(word: &str) -> String {
    quoted_for(word, cfg!(windows))
}

fn quoted_for(word: &str, is_windows: bool) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./=:".contains(c) || is_windows && c == '\\';
    if word.chars().all(is_plain) {
        word.to_owned()
    } else if is_windows {
        // Both cmd and PowerShell take these quotes, and no path on Windows holds one.
        format!("\"{word}\"")
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::quoted_for;

    #[test]
    fn a_path_is_quoted_for_the_shell_of_its_system() {
        assert_eq!(quoted_for("my cases/it's.case", false), r"'my cases/it'\''s.case'");
        assert_eq!(quoted_for(r"C:\my cases\it's.case", true), r#""C:\my cases\it's.case""#);
        assert_eq!(quoted_for(r"layerdiff-cases\a.case", true), r"layerdiff-cases\a.case");
    }
}
