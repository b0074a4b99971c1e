//! Lists of token ids and of step widths, as people type them.

use std::str::FromStr;

use layerdiff_report::wording::shortened;

use super::MAX_TOKENS;
use crate::Error;

/// Token ids, parsed from a list such as `1,2,3` or `[1, 2, 3]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tokens(pub Vec<u32>);

/// The tokens in each step, parsed from a list such as `128,1x16`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepWidths(pub Vec<usize>);

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(|c: char| c.is_whitespace() || ",;[](){}".contains(c)).filter(|item| !item.is_empty())
}

impl FromStr for Tokens {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self, Error> {
        let ids = items(list).map(|item| item.parse().map_err(|_| Error::NotAToken(shortened(item))));
        let ids: Vec<u32> = ids.take(MAX_TOKENS + 1).collect::<Result<_, _>>()?;
        if ids.len() > MAX_TOKENS {
            Err(Error::TooManyTokens)
        } else if list.split(']').filter(|part| items(part).next().is_some()).count() > 1 {
            Err(Error::SeveralLists)
        } else {
            Ok(Self(ids))
        }
    }
}

impl FromStr for StepWidths {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self, Error> {
        let (mut widths, mut total) = (Vec::new(), 0_usize);
        for item in items(list) {
            let (width, count) = item.split_once(['x', 'X', '×']).unwrap_or((item, "1"));
            let (Ok(width @ 1..), Ok(count @ 1..)) = (width.parse::<usize>(), count.parse::<usize>()) else {
                return Err(Error::NotAStep(item.to_owned()));
            };
            total = total.saturating_add(width.saturating_mul(count));
            if total > MAX_TOKENS {
                return Err(Error::TooManyTokens);
            }
            widths.extend(std::iter::repeat_n(width, count));
        }
        if widths.is_empty() { Err(Error::NotAStep(list.to_owned())) } else { Ok(Self(widths)) }
    }
}

#[cfg(test)]
mod tests {
    use super::{StepWidths, Tokens};

    #[test]
    fn lists_parse_as_people_type_them() {
        for list in
            ["1,2,30", "1, 2, 30,", "[1, 2, 30]", "1 2\t30\r\n", "[[1, 2, 30]]", "(1, 2, 30)", "{1,2,30};"]
        {
            assert_eq!(list.parse::<Tokens>().unwrap(), Tokens(vec![1, 2, 30]), "{list}");
        }
        assert_eq!("4, 1x3,2".parse::<StepWidths>().unwrap(), StepWidths(vec![4, 1, 1, 1, 2]));
    }

    #[test]
    fn senseless_lists_are_refused() {
        for list in ["-1", "1.5", "4294967296", "one"] {
            assert!(list.parse::<Tokens>().unwrap_err().to_string().contains(list));
        }
        assert!("[[1, 2], [3, 4]]".parse::<Tokens>().unwrap_err().to_string().contains("one sequence"));
        assert!(
            "1 ".repeat(super::MAX_TOKENS + 1)
                .parse::<Tokens>()
                .unwrap_err()
                .to_string()
                .contains("more than")
        );
        for list in ["", "0", "1x0", "x3", "1x99999999999999", "18446744073709551615x2"] {
            assert!(list.parse::<StepWidths>().is_err(), "{list}");
        }
    }
}
