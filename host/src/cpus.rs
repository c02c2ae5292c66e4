//! Lists of CPUs, and pinning threads to them.

use std::io;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Reads a list such as `1-15` or `0,2,4-6`, as `taskset` writes them, into ascending order.
pub fn parse(list: &str) -> Result<Vec<usize>, String> {
    let number = |text: &str| match text.trim().parse::<usize>() {
        Ok(cpu) if cpu < CpuSet::MAX_CPU => Ok(cpu),
        Ok(cpu) => Err(format!("CPU {cpu} is past the last possible one, {}", CpuSet::MAX_CPU - 1)),
        Err(_) => Err(format!("`{list}` is not a list of CPUs such as `1-15` or `0,2,4-6`")),
    };
    let mut cpus = Vec::new();
    for item in list.split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let first = number(first)?;
        let last = number(last)?;
        if first > last {
            return Err(format!("the CPU range {first}-{last} runs backwards"));
        }
        cpus.extend(first..=last);
    }
    cpus.sort_unstable();
    cpus.dedup();
    Ok(cpus)
}

/// Writes a list that [`parse`] reads back.
pub fn format(cpus: &[usize]) -> String {
    let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// The CPUs that the calling thread may run on, in ascending order.
pub fn allowed() -> Vec<usize> {
    match sched_getaffinity(None) {
        Ok(set) => (0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect(),
        // The host has more CPUs than a set can name, or a sandbox hides the call.
        Err(_) => (0..std::thread::available_parallelism().map_or(1, usize::from)).collect(),
    }
}

/// Confines the calling thread, and the threads and processes that it starts later, to `cpus`.
pub fn pin(cpus: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        if cpu >= CpuSet::MAX_CPU {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, format!("there is no CPU {cpu}")));
        }
        set.set(cpu);
    }
    Ok(sched_setaffinity(None, &set)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_read_in_any_order_and_write_as_ranges() {
        let cpus = parse("6, 0,2 ,4-6").unwrap();
        assert_eq!(cpus, [0, 2, 4, 5, 6]);
        assert_eq!(format(&cpus), "0,2,4-6");
    }

    #[test]
    fn bad_lists_name_their_fault() {
        for (list, fault) in [("", "not a list"), ("1,,2", "not a list"), ("3-1", "backwards"), ("0-99999", "past")] {
            assert!(parse(list).unwrap_err().contains(fault), "{list}");
        }
    }

    #[test]
    fn a_pinned_thread_is_allowed_only_its_cpu() {
        let last = *allowed().last().unwrap();
        let pinned = std::thread::spawn(move || pin(&[last]).map(|()| allowed()));
        assert_eq!(pinned.join().unwrap().unwrap(), [last]);
        assert!(pin(&[usize::MAX]).is_err());
    }
}
