//! The images that go with a request.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rig_core::message::{self as rig, DocumentSourceKind, ImageMediaType, MimeType};
use scopetree_host::{Image, ModelRequest};

/// Past 20 images Anthropic takes only small ones, and it takes no request above 32 MB.
const IMAGES: usize = 20;
const BYTES: u64 = 16 << 20;

#[derive(Default)]
pub(super) struct Images {
    /// By the place of the message, and of the image in it.
    loaded: HashMap<(usize, usize), rig::Image>,
}

impl Images {
    /// Reads the newest ones that fit.
    pub(super) async fn load(asked: &ModelRequest<'_>) -> Self {
        let mut loaded = HashMap::new();
        let mut bytes = 0;
        for (place, message) in asked.messages().iter().enumerate().rev() {
            for (number, image) in message.images().iter().enumerate().rev() {
                if loaded.len() == IMAGES || bytes > BYTES {
                    return Self { loaded };
                }
                match asked.session().read_image(image).await {
                    Ok(data) => {
                        bytes += data.len() as u64;
                        loaded.insert((place, number), encode(image, &data));
                    }
                    Err(error) => super::warn_once(asked, error.to_string()).await,
                }
            }
        }
        Self { loaded }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.loaded.is_empty()
    }

    /// One for each of the `count` images of the message at `place`, or `None` where it is left out.
    pub(super) fn of(
        &self,
        place: usize,
        count: usize,
    ) -> impl Iterator<Item = Option<rig::Image>> {
        (0..count).map(move |number| self.loaded.get(&(place, number)).cloned())
    }
}

fn encode(image: &Image, data: &[u8]) -> rig::Image {
    rig::Image {
        data: DocumentSourceKind::Base64(BASE64_STANDARD.encode(data)),
        media_type: ImageMediaType::from_mime_type(image.media_type()),
        ..rig::Image::default()
    }
}
