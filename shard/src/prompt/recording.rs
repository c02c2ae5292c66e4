//! How long a recording is. The engine says so only in some of its answers, and never beforehand.

use std::io::Cursor;
use std::panic::AssertUnwindSafe;

use bytes::Bytes;
use futures_util::FutureExt;
use symphonia::core::errors::Error;
use symphonia::core::formats::TrackType;
use symphonia::core::formats::probe::Hint;
use symphonia::core::io::MediaSourceStream;

use super::turns::give_way;

/// For a file that we cannot read: 128 kbit/s, the commonest rate of compressed sound.
const USUAL_BYTES_PER_SECOND: usize = 16_000;
/// Even silence takes more, so a file that claims less is damaged.
const LEAST_BYTES_PER_SECOND: f64 = 20.0;
const WAV_HEADER_BYTES: usize = 256;
/// A few milliseconds of work.
const PACKETS_PER_TURN: usize = 4096;

pub async fn recording_seconds(file: Bytes) -> u32 {
    let bytes_per_second = wav_bytes_per_second(&file).unwrap_or(USUAL_BYTES_PER_SECOND);
    let by_size = file.len().div_ceil(bytes_per_second);
    let believable = f64::MIN_POSITIVE..=file.len() as f64 / LEAST_BYTES_PER_SECOND;
    match AssertUnwindSafe(walk_packets(file)).catch_unwind().await {
        Ok(Some(seconds)) if believable.contains(&seconds) => seconds.ceil() as u32,
        _ => by_size as u32,
    }
}

/// A WAV file that was written to a pipe has no length in its header, and engines read it to its end.
fn wav_bytes_per_second(file: &[u8]) -> Option<usize> {
    let header = file.get(8..file.len().min(WAV_HEADER_BYTES))?.strip_prefix(b"WAVE")?;
    let format = &header[memchr::memmem::find(header, b"fmt ")?..];
    let rate = u32::from_le_bytes(format.get(16..20)?.try_into().ok()?);
    if rate == 0 { None } else { Some(rate as usize) }
}

/// An MP4 fragment may claim billions of samples in a few bytes, and symphonia counts through them without a pause.
fn claims_countless_samples(file: &[u8]) -> bool {
    let mut samples = 0;
    for start in memchr::memmem::find_iter(file, b"trun") {
        // With any of these flags each sample takes bytes of its own, which bounds their number.
        if let Some(&[_, _, per_sample_flags, _, a, b, c, d]) = file.get(start + 4..start + 12)
            && per_sample_flags & 0xf == 0
        {
            samples += u64::from(u32::from_be_bytes([a, b, c, d]));
        }
    }
    samples > file.len() as u64 && memchr::memmem::find(file, b"moof").is_some()
}

/// A header may lie about the length, and a browser's recordings have none, so the packets are counted.
async fn walk_packets(file: Bytes) -> Option<f64> {
    if claims_countless_samples(&file) {
        return None;
    }
    // A table can list any number of empty packets.
    let max_packets = file.len();
    let source = MediaSourceStream::new(Box::new(Cursor::new(file)), Default::default());
    let probed = symphonia::default::get_probe().probe(&Hint::new(), source, Default::default(), Default::default());
    let mut reader = probed.ok()?;
    let track = reader.first_track(TrackType::Audio)?;
    let track_id = track.id;
    let tick_seconds = track.time_base.map(|base| f64::from(base.numer.get()) / f64::from(base.denom.get()))?;

    // Some containers give each packet's length, and others only its time.
    let mut summed_ticks = 0.0;
    let mut spanned_ticks = 0.0;
    let mut first_tick = None;
    for count in 1..=max_packets {
        let packet = match reader.next_packet() {
            Ok(Some(packet)) => packet,
            // A file that is cut short ends with an error.
            Ok(None) | Err(Error::IoError(_)) => return Some(f64::max(summed_ticks, spanned_ticks) * tick_seconds),
            Err(_) => return None,
        };
        if packet.track_id == track_id {
            let tick = packet.pts.get() as f64;
            summed_ticks += packet.dur.get() as f64;
            spanned_ticks = tick - *first_tick.get_or_insert(tick);
        }
        if count.is_multiple_of(PACKETS_PER_TURN) {
            give_way().await;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::prompt::finish;

    /// Each holds 4.5 seconds of silence.
    fn recordings() -> Vec<(String, Vec<u8>)> {
        let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/recordings")).unwrap();
        let paths = folder.map(|file| file.unwrap().path()).filter(|path| path.extension().unwrap() != "md");
        paths.map(|path| (path.display().to_string(), std::fs::read(path).unwrap())).collect()
    }

    #[test]
    fn every_usual_format_gives_its_length() {
        assert_eq!(recordings().len(), 9);
        for (name, file) in recordings() {
            assert_eq!(finish(recording_seconds(file.into())), 5, "{name}");
        }
        assert_eq!(finish(recording_seconds(vec![b'x'; 100_000].into())), 7);
    }

    #[test]
    fn a_header_that_says_nothing_follows_is_not_believed() {
        let (_, mut file) = recordings().into_iter().find(|(name, _)| name.ends_with("silence.wav")).unwrap();
        let length = memchr::memmem::find(&file, b"data").unwrap() + 4;
        file[length..length + 4].fill(0);
        assert_eq!(finish(recording_seconds(file.into())), 5);
    }

    #[test]
    fn a_file_that_is_cut_short_has_the_length_of_what_is_there() {
        let (_, file) = recordings().into_iter().find(|(name, _)| name.ends_with("silence.wav")).unwrap();
        assert_eq!(finish(recording_seconds(Bytes::copy_from_slice(&file[..file.len() / 2]))), 3);
    }

    #[test]
    fn a_fragment_that_claims_billions_of_samples_is_not_read() {
        let fragment = |samples: u32| [&b"moof....trun\0\0\0\0"[..], &samples.to_be_bytes()].concat();
        assert!(claims_countless_samples(&fragment(u32::MAX)) && !claims_countless_samples(&fragment(9)));
    }
}
