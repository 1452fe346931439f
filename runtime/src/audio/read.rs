//! Audio in: WAV, FLAC or MP3, told apart by their content.

use std::io::Cursor;

use anyhow::{Context, Result, ensure};
use symphonia::core::formats::TrackType;
use symphonia::core::formats::probe::Hint;
use symphonia::core::io::MediaSourceStream;
use symphonia::default::{get_codecs, get_probe};

const UNKNOWN: &str = "it is not WAV, FLAC or MP3 audio that m3 reads; save it as one of those";
const DAMAGED: &str = "it is damaged; save it again";

/// Mono samples.
pub struct Clip {
    pub samples: Vec<f32>,
    pub sample_rate: u32,
}

impl Clip {
    pub fn check_rate(rate: u32) -> Result<()> {
        ensure!((1000..=768_000).contains(&rate), "its sample rate is {rate} Hz, outside 1,000 to 768,000");
        Ok(())
    }
}

/// The mean of a file's channels. Reading stops just past `seconds`, so a longer file shows without being decoded.
pub fn read_mono(bytes: Vec<u8>, seconds: usize) -> Result<Clip> {
    let stream = MediaSourceStream::new(Box::new(Cursor::new(bytes)), Default::default());
    let mut format =
        get_probe().probe(&Hint::new(), stream, Default::default(), Default::default()).context(UNKNOWN)?;
    let track = format.default_track(TrackType::Audio).context(UNKNOWN)?;
    let (id, parameters) = (track.id, track.codec_params.as_ref().and_then(|codec| codec.audio()).context(UNKNOWN)?);
    let mut decoder = get_codecs().make_audio_decoder(parameters, &Default::default()).context(UNKNOWN)?;
    let sample_rate = parameters.sample_rate.context(UNKNOWN)?;
    Clip::check_rate(sample_rate)?;

    let (mut samples, mut interleaved) = (Vec::new(), Vec::<f32>::new());
    while samples.len() <= seconds * sample_rate as usize {
        let packet = match format.next_packet() {
            Ok(Some(packet)) if packet.track_id != id => continue,
            Ok(Some(packet)) => packet,
            Ok(None) => break,
            // A WAV that was written to a pipe claims more data than it has.
            Err(symphonia::core::errors::Error::IoError(_)) => break,
            Err(error) => return Err(error).context(DAMAGED),
        };
        let audio = decoder.decode(&packet).context(DAMAGED)?;
        audio.copy_to_vec_interleaved(&mut interleaved);
        let channels = audio.num_planes().max(1);
        samples.extend(interleaved.chunks(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32));
    }
    Ok(Clip { samples, sample_rate })
}
