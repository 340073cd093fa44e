// Segments a scan through `slabseg serve`. It needs Java 11 or later, and no library.
//
//   SLABSEG_TOKEN=... java examples/Segment.java http://127.0.0.1:8104 liver ct.nii.gz mask.nii.gz

import java.io.IOException;
import java.net.URI;
import java.net.URLEncoder;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;

public class Segment {
    public static void main(String[] arguments) throws IOException, InterruptedException {
        String token = System.getenv("SLABSEG_TOKEN");
        if (arguments.length != 4 || token == null) {
            System.err.println("usage: SLABSEG_TOKEN=... java Segment.java URL MODEL SCAN MASK.nii.gz");
            System.exit(2);
        }
        String model = URLEncoder.encode(arguments[1], StandardCharsets.UTF_8);
        HttpRequest request = HttpRequest.newBuilder(URI.create(arguments[0] + "/v1/segment?model=" + model))
                .header("Authorization", "Bearer " + token.strip())
                .POST(HttpRequest.BodyPublishers.ofFile(Path.of(arguments[2])))
                .build();
        HttpClient client = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
        HttpResponse<byte[]> reply = client.send(request, HttpResponse.BodyHandlers.ofByteArray());

        if (reply.statusCode() != 200) {
            // The body is JSON, with a code for programs and a message for people.
            System.err.println(reply.statusCode() + " " + new String(reply.body(), StandardCharsets.UTF_8));
            System.exit(1);
        }
        Files.write(Path.of(arguments[3]), reply.body());
        reply.headers().firstValue("Slabseg-Warnings")
                .filter(codes -> !codes.isEmpty())
                .ifPresent(codes -> System.err.println("warnings: " + codes));
    }
}
