//! A set of CPUs, as a list or a mask.

use rustix::thread::CpuSet;

/// Gives the CPUs in order, and none for `any`.
pub(super) fn parse(text: &str) -> Option<Vec<usize>> {
    let mut cpus = match text.strip_prefix("0x") {
        _ if text == "any" => return Some(Vec::new()),
        Some(mask) => of_mask(mask)?,
        None => of_list(text)?,
    };
    cpus.sort_unstable();
    cpus.dedup();
    (*cpus.last()? < CpuSet::MAX_CPU).then_some(cpus)
}

fn of_mask(mask: &str) -> Option<Vec<usize>> {
    let digits: Option<Vec<u32>> = mask.chars().rev().map(|digit| digit.to_digit(16)).collect();
    let digits = digits?;
    let is_set = |cpu: &usize| digits[cpu / 4] >> (cpu % 4) & 1 != 0;
    Some((0..4 * digits.len()).filter(is_set).collect())
}

fn of_list(list: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for item in list.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let (first, last): (usize, usize) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last && last < CpuSet::MAX_CPU).then(|| cpus.extend(first..=last))?;
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn lists_and_masks_name_the_same_cpus() {
        assert_eq!(parse("7-9, 0,4"), Some(vec![0, 4, 7, 8, 9]));
        assert_eq!(parse("0x0391"), parse("0,4,7-9"));
        assert_eq!(parse("any"), Some(Vec::new()));
        for bad in ["", "0x", "0x0", "0xg", "3-1", "1,", "-1", "0-99999999999"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }
}
