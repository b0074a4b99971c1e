//! Puts users' text into a command that a report prints.

/// `word` as this system's shell takes it.
pub fn quoted(word: &str) -> String {
    quoted_for(word, cfg!(windows))
}

fn quoted_for(word: &str, is_windows: bool) -> String {
    // PowerShell takes typographic quotes for plain ones.
    const SINGLE_QUOTES: &str = "'‘’‚‛";
    const ACTIVE_IN_DOUBLE_QUOTES: &str = "\"“”„$`%";
    let own_signs = if is_windows { "\\" } else { ",@" };
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./=:".contains(c) || own_signs.contains(c);
    // zsh replaces a word that starts with `=` by the path of a program.
    if word.chars().all(is_plain) && !word.is_empty() && !word.starts_with('=') {
        word.to_owned()
    } else if is_windows && word.contains(|c| ACTIVE_IN_DOUBLE_QUOTES.contains(c)) {
        // No quotes keep these as text in both shells, so this is for PowerShell.
        let doubled =
            word.chars().flat_map(|c| std::iter::repeat_n(c, 1 + usize::from(SINGLE_QUOTES.contains(c))));
        format!("'{}'", String::from_iter(doubled))
    } else if is_windows {
        // Both cmd and PowerShell take these quotes.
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

    #[test]
    fn no_word_is_lost_or_expanded() {
        assert_eq!(
            ["", "=ls", "9,1", "a@2"].map(|word| quoted_for(word, false)),
            ["''", "'=ls'", "9,1", "a@2"]
        );
        assert_eq!(
            ["9,1", "$(ls)", "\"it's’"].map(|word| quoted_for(word, true)),
            ["\"9,1\"", "'$(ls)'", "'\"it''s’’'"]
        );
    }
}
